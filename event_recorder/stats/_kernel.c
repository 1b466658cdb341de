/* Statistics of many tensors and arrays in one call.
 *
 * Each value is read once. Only where float32 arithmetic may have spoilt the result is it read again, as a double.
 * host.py, fingerprints.py and pooling.py are the specification, and take over whatever is declined here. This file uses Python's
 * stable ABI alone. It asks a tensor through its public methods, and an array through NumPy's array interface.
 */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* The loader picks the widest vector instructions that the processor has. */
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#endif
#endif
#ifndef VECTORISED
#define VECTORISED
#endif

enum {
    MAX_AXES = 16,
    MAX_NESTING = 2,      /* A list of lists of numbers */
    LANES = 16,           /* Sums run in this many lanes, so every processor adds in the same order. */
    BLOCK = 512,          /* Values are converted this many at a time. Float32 sums of so few stay within 2e-6. */
    SAMPLE = 1024,        /* The most values in a fingerprint. */
    LARGE = 1 << 16,      /* Other threads may run while this many values are read. */
    TOO_LARGE = 1 << 28,  /* Signals wait while we read, so more are left to Python. */
};
/* As in columns.py. */
enum { NORM, MIN, MAX, MEAN, STD, NONFINITE, FINGERPRINT, MAX_ABS, PRESENT, SPARE };

/* In the order of `_KERNEL_DTYPES` in summary.py. */
typedef enum { F32, F64, F16, BF16, BOOL, I8, I16, I32, I64, U8, U16, U32, U64, DTYPES } Dtype;
static const char TYPE_KINDS[DTYPES] = {'f', 'f', 'f', 0, 'b', 'i', 'i', 'i', 'i', 'u', 'u', 'u', 'u'};
static const int ITEM_SIZES[DTYPES] = {4, 8, 2, 2, 1, 1, 2, 4, 8, 1, 2, 4, 8};

typedef struct {
    Py_ssize_t size, stride; /* in values, and in bytes */
} Axis;

typedef struct {
    const char *data;
    PyObject *owner; /* Of the memory. It is held while we read, as another thread may give a tensor new storage. */
    Dtype dtype;
    int rank;
    Axis axes[MAX_AXES];
} View;

/* Reading values */

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float float_from_half(uint16_t half) {
    uint32_t exponent = half & 0x7c00, sign = (uint32_t)(half & 0x8000) << 16;
    uint32_t bias = exponent == 0x7c00 ? 255 - 31 : exponent ? 127 - 15 : 127 - 14;
    uint32_t bits = sign | (((uint32_t)(half & 0x7fff) << 13) + (bias << 23));
    /* A subnormal has been given a leading one, which is taken off again. */
    return float_from_bits(bits) - float_from_bits(exponent ? 0 : sign | bias << 23);
}

/* `memcpy` allows unaligned arrays. The first loop's constant stride lets the compiler vectorise it. */
#define CONVERT(type, expression)                       \
    if (stride == sizeof(type)) {                       \
        for (Py_ssize_t i = 0; i < count; i++) {        \
            type x;                                     \
            memcpy(&x, from + i * sizeof x, sizeof x);  \
            to[i] = (expression);                       \
        }                                               \
    } else {                                            \
        for (Py_ssize_t i = 0; i < count; i++) {        \
            type x;                                     \
            memcpy(&x, from + i * stride, sizeof x);    \
            to[i] = (expression);                       \
        }                                               \
    }                                                   \
    break

VECTORISED static void convert(Dtype dtype, const char *from, Py_ssize_t stride, Py_ssize_t count, double *to) {
    switch (dtype) {
    case F32: CONVERT(float, x);
    case F64: CONVERT(double, x);
    case F16: CONVERT(uint16_t, float_from_half(x));
    case BF16: CONVERT(uint16_t, float_from_bits((uint32_t)x << 16));
    case BOOL: CONVERT(uint8_t, x != 0);
    case I8: CONVERT(int8_t, x);
    case I16: CONVERT(int16_t, x);
    case I32: CONVERT(int32_t, x);
    case I64: CONVERT(int64_t, x);
    case U8: CONVERT(uint8_t, x);
    case U16: CONVERT(uint16_t, x);
    case U32: CONVERT(uint32_t, x);
    case U64: CONVERT(uint64_t, x);
    default: break;
    }
}

/* For the dtypes whose values a float32 holds exactly. */
VECTORISED static void convert_narrow(Dtype dtype, const char *from, Py_ssize_t stride, Py_ssize_t count, float *to) {
    switch (dtype) {
    case F32: CONVERT(float, x);
    case F16: CONVERT(uint16_t, float_from_half(x));
    case BF16: CONVERT(uint16_t, float_from_bits((uint32_t)x << 16));
    case BOOL: CONVERT(uint8_t, x != 0);
    case I8: CONVERT(int8_t, x);
    case I16: CONVERT(int16_t, x);
    case U8: CONVERT(uint8_t, x);
    case U16: CONVERT(uint16_t, x);
    default: break;
    }
}

static bool is_narrow(Dtype dtype) { return dtype == F32 || ITEM_SIZES[dtype] < 4; }

static double size_of(const View *view) {
    double size = 1;
    for (int axis = 0; axis < view->rank; axis++) size *= (double)view->axes[axis].size;
    return size;
}

/* Join each axis to the one before where they run on, so that a contiguous view has one. At least one is left. */
static void join_axes(View *view) {
    Axis *axes = view->axes;
    int rank = 0;
    for (int axis = 0; axis < view->rank; axis++) {
        Axis next = axes[axis];
        if (next.size == 1) continue;
        if (rank && axes[rank - 1].stride == next.size * next.stride) next.size *= axes[--rank].size;
        axes[rank++] = next;
    }
    if (!rank) axes[rank++] = (Axis){1, 0};
    view->rank = rank;
}

/* Sort the axes by stride, and drop those along which values merely repeat. */
static void put_in_memory_order(View *view) {
    Axis *axes = view->axes;
    for (int axis = 0; axis < view->rank; axis++) {
        Axis next = axes[axis];
        if (!next.stride) next.size = 1;
        int place = axis;
        for (; place && llabs(axes[place - 1].stride) < llabs(next.stride); place--) axes[place] = axes[place - 1];
        axes[place] = next;
    }
    join_axes(view);
}

/* Where value `index` lies, counting over the first `rank` axes. */
static const char *address(const View *view, int rank, Py_ssize_t index) {
    const char *found = view->data;
    for (int axis = rank - 1; axis >= 0; axis--) {
        found += index % view->axes[axis].size * view->axes[axis].stride;
        index /= view->axes[axis].size;
    }
    return found;
}

/* Statistics */

typedef struct {
    double sum[LANES], squares[LANES], low[LANES], high[LANES];
    double origin; /* Sums are of distances from the first value, so a large mean does not swamp the spread. */
    double nonfinite;
    bool has_nan;
} Moments;

/* `block` must have room to be padded to whole lanes. */
VECTORISED static void add_block(Moments *restrict moments, double *restrict block, Py_ssize_t count) {
    const double origin = moments->origin;
    for (Py_ssize_t i = count; i % LANES; i++) block[i] = origin;
    for (Py_ssize_t start = 0; start < count; start += LANES) {
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++) {
            double x = block[start + lane], distance = x - origin;
            double low = moments->low[lane], high = moments->high[lane];
            moments->sum[lane] += distance;
            moments->squares[lane] += distance * distance;
            moments->low[lane] = low < x ? low : x;
            moments->high[lane] = high > x ? high : x;
        }
    }
    int spoilt = 0;
#pragma omp simd reduction(| : spoilt)
    for (int lane = 0; lane < LANES; lane++) spoilt |= moments->sum[lane] - moments->sum[lane] != 0;
    if (spoilt) {
        int nonfinite = 0, nans = 0;
        for (Py_ssize_t i = 0; i < count; i++) {
            nonfinite += block[i] - block[i] != 0;
            nans += block[i] != block[i];
        }
        moments->nonfinite += nonfinite;
        moments->has_nan |= nans > 0;
    }
}

/* Four times as fast as `add_block`. It needs an origin of zero, and leaves non-finite values to show in the sums. */
VECTORISED static void add_narrow_block(Moments *restrict moments, const float *restrict block, Py_ssize_t count) {
    float sum[LANES], squares[LANES], low[LANES], high[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        sum[lane] = squares[lane] = 0;
        low[lane] = high[lane] = block[0];
    }
    const Py_ssize_t whole = count - count % LANES;
    for (Py_ssize_t start = 0; start < whole; start += LANES) {
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++) {
            float x = block[start + lane], lowest = low[lane], highest = high[lane];
            sum[lane] += x;
            squares[lane] += x * x;
            low[lane] = lowest < x ? lowest : x;
            high[lane] = highest > x ? highest : x;
        }
    }
#pragma omp simd
    for (int lane = 0; lane < LANES; lane++) {
        double lowest = moments->low[lane], highest = moments->high[lane];
        moments->sum[lane] += sum[lane];
        moments->squares[lane] += squares[lane];
        moments->low[lane] = lowest < low[lane] ? lowest : low[lane];
        moments->high[lane] = highest > high[lane] ? highest : high[lane];
    }
    for (Py_ssize_t i = whole; i < count; i++) {
        double x = block[i];
        moments->sum[0] += x;
        moments->squares[0] += x * x;
        moments->low[0] = Py_MIN(moments->low[0], x);
        moments->high[0] = Py_MAX(moments->high[0], x);
    }
}

/* Returns the first value. */
static double begin_moments(const View *view, Moments *moments) {
    double first;
    convert(view->dtype, view->data, 0, 1, &first);
    *moments = (Moments){0};
    for (int lane = 0; lane < LANES; lane++) moments->low[lane] = moments->high[lane] = first;
    return first;
}

static void take_narrow_moments(const View *view, Moments *moments) {
    begin_moments(view, moments);
    const Axis inner = view->axes[view->rank - 1];
    const Py_ssize_t runs = (Py_ssize_t)size_of(view) / inner.size;
    float block[BLOCK];
    for (Py_ssize_t run = 0; run < runs; run++) {
        const char *start = address(view, view->rank - 1, run);
        const bool is_ready = view->dtype == F32 && inner.stride == sizeof(float) && !((uintptr_t)start % sizeof(float));
        for (Py_ssize_t done = 0; done < inner.size; done += BLOCK) {
            const Py_ssize_t count = Py_MIN(inner.size - done, BLOCK);
            const char *from = start + done * inner.stride;
            if (!is_ready) convert_narrow(view->dtype, from, inner.stride, count, block);
            add_narrow_block(moments, is_ready ? (const float *)from : block, count);
        }
    }
}

static void take_moments(const View *view, Moments *moments) {
    moments->origin = begin_moments(view, moments);

    const Axis inner = view->axes[view->rank - 1];
    const Py_ssize_t runs = (Py_ssize_t)size_of(view) / inner.size;
    double block[BLOCK];
    Py_ssize_t filled = 0;
    for (Py_ssize_t run = 0; run < runs; run++) {
        const char *start = address(view, view->rank - 1, run);
        for (Py_ssize_t done = 0; done < inner.size;) {
            Py_ssize_t count = Py_MIN(inner.size - done, BLOCK - filled);
            convert(view->dtype, start + done * inner.stride, inner.stride, count, block + filled);
            done += count;
            filled += count;
            if (filled == BLOCK) {
                add_block(moments, block, filled);
                filled = 0;
            }
        }
    }
    add_block(moments, block, filled);
}

static void write_extremes(double low, double high, double nonfinite, double *row) {
    row[MIN] = low;
    row[MAX] = high;
    row[MAX_ABS] = Py_MAX(fabs(low), fabs(high));
    row[NONFINITE] = nonfinite;
    if (nonfinite) {
        row[NORM] = row[MAX_ABS];
        row[MEAN] = low + high;
        row[STD] = NAN;
    }
}

static bool can_square(double value) { return value < 1e140 && (value > 1e-140 || value == 0); }

/* Each of `count` values occurs `repeats` times. Returns false for doubles whose squares overflow or underflow. */
static bool write_statistics(const Moments *moments, double count, double repeats, double *row) {
    double sum = 0, squares = 0, origin = moments->origin, low = moments->low[0], high = moments->high[0];
    for (int lane = 0; lane < LANES; lane++) {
        sum += moments->sum[lane];
        squares += moments->squares[lane];
        low = Py_MIN(low, moments->low[lane]);
        high = Py_MAX(high, moments->high[lane]);
    }
    if (moments->has_nan) low = high = NAN;
    row[NORM] = sqrt((squares + 2 * origin * sum + count * origin * origin) * repeats);
    row[MEAN] = low == high ? low : (count * origin + sum) / count;
    row[STD] = low == high ? 0 : sqrt(Py_MAX(squares - sum * sum / count, 0) / count);
    write_extremes(low, high, moments->nonfinite * repeats, row);
    return row[NONFINITE] || can_square(row[MAX_ABS]);
}

/* Float32 sums are spoilt by overflow, underflow, a non-finite value, or a mean that dwarfs the spread. */
static bool survived_float32(const double *row, double size) {
    const double typical = row[NORM] / sqrt(size);
    if (typical == 0) return row[MIN] == 0 && row[MAX] == 0;
    return isfinite(typical) && typical > 1e-15 && (row[MIN] == row[MAX] || row[STD] > typical / 10);
}

/* `view` holds each distinct value once, of `size` in all. Returns whether the row was written. */
static bool take_statistics(const View *view, double size, double *row) {
    const double count = size_of(view);
    Moments moments;
    if (is_narrow(view->dtype) && view->axes[view->rank - 1].size >= BLOCK) {
        take_narrow_moments(view, &moments);
        if (write_statistics(&moments, count, size / count, row) && survived_float32(row, size)) return true;
    }
    take_moments(view, &moments);
    return write_statistics(&moments, count, size / count, row);
}

static double weights[SAMPLE];

static Py_ssize_t sampling_step(Py_ssize_t size) { return (size + SAMPLE - 1) / SAMPLE | 1; }

/* `terms` is used up. */
static double weighted_sum(double *terms, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) terms[i] = isfinite(terms[i]) ? terms[i] * weights[i] : 0;
    /* The order of NumPy's `einsum`, so that on x86-64 the two agree to the last bit. */
    double sums[2] = {0, 0};
    Py_ssize_t i = 0;
    for (; i + 8 <= count; i += 8) {
        for (int term = 7; term >= 0; term--) sums[term % 2] += terms[i + term];
    }
    for (; i < count; i++) sums[i % 2] += terms[i];
    return sums[0] + sums[1];
}

static double fingerprint(const View *view) {
    const Py_ssize_t size = (Py_ssize_t)size_of(view), step = sampling_step(size), count = (size + step - 1) / step;
    double terms[SAMPLE];
    if (view->rank == 1) {
        convert(view->dtype, view->data, step * view->axes[0].stride, count, terms);
    } else {
        for (Py_ssize_t i = 0; i < count; i++) convert(view->dtype, address(view, view->rank, i * step), 0, 1, terms + i);
    }
    return weighted_sum(terms, count);
}

/* Returns whether the row was written. The view is not empty. */
static bool summarise_view(View *view, bool with_fingerprint, double *row) {
    const double size = size_of(view);
    if (size > (double)(PY_SSIZE_T_MAX / 16)) return false;
    join_axes(view);
    View distinct = *view;
    put_in_memory_order(&distinct);
    const double count = size_of(&distinct);
    if (count > TOO_LARGE) return false;

    PyThreadState *thread = count >= LARGE ? PyEval_SaveThread() : NULL;
    bool written = take_statistics(&distinct, size, row);
    if (written && with_fingerprint) row[FINGERPRINT] = fingerprint(view);
    if (thread) PyEval_RestoreThread(thread);
    return written;
}

/* Finding the values. These functions return false for what they decline, perhaps with an exception set. */

enum { ARRAY_STRUCT, IS_CPU, IS_NEG, DTYPE, SHAPE, STRIDE, DATA_PTR, STORAGE, STORAGE_OFFSET, NBYTES, NAMES };
static const char *const NAME_TEXTS[NAMES] = {
    "__array_struct__", "is_cpu",   "is_neg",          "dtype",          "shape",
    "stride",           "data_ptr", "untyped_storage", "storage_offset", "nbytes",
};
static PyObject *names[NAMES];

/* What `__array_struct__` points to. */
typedef struct {
    int two, rank;
    char kind;
    int item_size, flags;
    Py_intptr_t *shape, *strides;
    char *data;
} ArrayInterface;
enum { NOT_SWAPPED = 0x200 };

static bool view_array(PyObject *array, View *view) {
    view->owner = PyObject_GetAttr(array, names[ARRAY_STRUCT]);
    const ArrayInterface *found = view->owner ? PyCapsule_GetPointer(view->owner, NULL) : NULL;
    if (!found || found->rank > MAX_AXES || !(found->flags & NOT_SWAPPED)) return false;
    view->data = found->data;
    view->rank = found->rank;
    for (int axis = 0; axis < found->rank; axis++) view->axes[axis] = (Axis){found->shape[axis], found->strides[axis]};
    for (view->dtype = 0; view->dtype < DTYPES; view->dtype++) {
        if (TYPE_KINDS[view->dtype] == found->kind && ITEM_SIZES[view->dtype] == found->item_size) return true;
    }
    return false;
}

static PyObject *call(PyObject *object, int name) { return PyObject_CallMethodObjArgs(object, names[name], NULL); }

/* Takes over the reference. A failure gives -1. */
static long long as_integer(PyObject *number) {
    long long value = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    return value;
}

static bool read_axes(PyObject *tensor, View *view) {
    PyObject *shape = PyObject_GetAttr(tensor, names[SHAPE]);
    PyObject *strides = shape ? call(tensor, STRIDE) : NULL;
    Py_ssize_t rank = strides ? PyTuple_Size(strides) : -1;
    bool fits = rank >= 0 && rank <= MAX_AXES && rank == PyTuple_Size(shape);
    view->rank = (int)rank;
    for (int axis = 0; fits && axis < rank; axis++) {
        Py_ssize_t size = PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
        Py_ssize_t stride = size > 1 ? PyLong_AsSsize_t(PyTuple_GetItem(strides, axis)) : 0;
        fits = size >= 0 && stride >= 0 && stride <= PY_SSIZE_T_MAX / 8;
        view->axes[axis] = (Axis){size, fits ? stride * ITEM_SIZES[view->dtype] : 0};
    }
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return fits;
}

/* FSDP and offloading shrink a tensor's storage, and leave its shape as it was. */
static bool storage_holds(PyObject *tensor, View *view) {
    long long offset = as_integer(call(tensor, STORAGE_OFFSET));
    view->owner = offset < 0 ? NULL : call(tensor, STORAGE);
    if (!view->owner) return false;
    /* A functional tensor has no memory, and a slice of it has its offset for an address. */
    if ((double)(uintptr_t)view->data <= (double)offset * ITEM_SIZES[view->dtype]) return false;
    long long held = as_integer(call(view->owner, NBYTES));
    double needed = ((double)offset + 1) * ITEM_SIZES[view->dtype];
    for (int axis = 0; axis < view->rank; axis++) {
        needed += (double)(view->axes[axis].size - 1) * (double)view->axes[axis].stride;
    }
    return needed <= (double)held;
}

/* Sparse, nested and transformed tensors raise when they are asked for their shape or address. */
static bool view_tensor(PyObject *tensor, PyObject *dtypes, View *view) {
    if (as_integer(PyObject_GetAttr(tensor, names[IS_CPU])) != 1 || as_integer(call(tensor, IS_NEG)) != 0) return false;
    PyObject *dtype = PyObject_GetAttr(tensor, names[DTYPE]);
    if (!dtype) return false;
    long long number = as_integer(Py_XNewRef(PyDict_GetItem(dtypes, dtype)));
    Py_DECREF(dtype);
    if (number < 0 || number >= DTYPES) return false;
    view->dtype = (Dtype)number;
    if (!read_axes(tensor, view)) return false;
    PyObject *pointer = call(tensor, DATA_PTR);
    if (!pointer) return false;
    view->data = PyLong_AsVoidPtr(pointer);
    Py_DECREF(pointer);
    return size_of(view) == 0 || (view->data && storage_holds(tensor, view));
}

/* Rows */

typedef struct {
    PyObject *array_types, *tensor_type, *parameter_type, *dtypes;
    bool with_fingerprint;
} Request;

/* The `measure` functions fill a row and return the number of values. With none, the row is left alone. */
#define DECLINED -1.0

static double measure(PyObject *item, const Request *request, int depth, double *row);

static double measure_number(double value, double *row) {
    row[NORM] = fabs(value);
    row[MEAN] = value;
    row[STD] = 0;
    row[FINGERPRINT] = isfinite(value) ? value : 0;
    write_extremes(value, value, !isfinite(value), row);
    return row[NONFINITE] || can_square(row[NORM]) ? 1 : DECLINED;
}

static double measure_array(PyObject *item, const Request *request, double *row) {
    PyObject *type = (PyObject *)Py_TYPE(item);
    View view;
    view.owner = NULL;
    bool found = type == request->tensor_type || type == request->parameter_type
                     ? view_tensor(item, request->dtypes, &view)
                     : PySet_Contains(request->array_types, type) == 1 && view_array(item, &view);
    double size = found ? size_of(&view) : DECLINED;
    if (size > 0 && !summarise_view(&view, request->with_fingerprint, row)) size = DECLINED;
    Py_XDECREF(view.owner);
    return size;
}

/* All values of a list's members together. Its fingerprint is that of their fingerprints. */
static double measure_list(PyObject *list, const Request *request, int depth, double *row) {
    const Py_ssize_t length = PySequence_Size(list), step = sampling_step(length);
    double terms[SAMPLE];
    double size = 0, mean = 0, deviations = 0, squares = 0, nonfinite = 0, low = INFINITY, high = -INFINITY;
    for (Py_ssize_t index = 0; index < length; index++) {
        double part[SPARE] = {0};
        PyObject *member = PySequence_GetItem(list, index);
        const double count = member ? measure(member, request, depth + 1, part) : DECLINED;
        Py_XDECREF(member);
        if (count == DECLINED) return DECLINED;
        if (index % step == 0) terms[index / step] = part[FINGERPRINT];
        if (count == 0) continue;
        const double shift = part[MEAN] - mean, share = count / (size + count);
        mean += shift * share;
        deviations += part[STD] * part[STD] * count + shift * shift * size * share;
        squares += part[NORM] * part[NORM];
        nonfinite += part[NONFINITE];
        size += count;
        if (part[MIN] < low || isnan(part[MIN])) low = part[MIN];
        if (part[MAX] > high || isnan(part[MAX])) high = part[MAX];
    }
    if (size == 0) return 0;
    row[NORM] = sqrt(squares);
    row[MEAN] = mean;
    row[STD] = sqrt(deviations / size);
    write_extremes(low, high, nonfinite, row);
    if (request->with_fingerprint) row[FINGERPRINT] = weighted_sum(terms, (length + step - 1) / step);
    return size;
}

static double measure(PyObject *item, const Request *request, int depth, double *row) {
    if (PyFloat_Check(item)) return measure_number(PyFloat_AsDouble(item), row);
    if (PyLong_Check(item)) {
        const double value = PyLong_AsDouble(item);
        return value == -1 && PyErr_Occurred() ? DECLINED : measure_number(value, row);
    }
    if (PyList_CheckExact(item) || PyTuple_CheckExact(item)) {
        return depth < MAX_NESTING ? measure_list(item, request, depth, row) : DECLINED;
    }
    return measure_array(item, request, row);
}

/* Write the item's `columns` into `cells`. What it has no value for is left alone. */
static bool write_row(PyObject *item, const Request *request, const char *columns, Py_ssize_t width, char *cells) {
    double row[SPARE] = {[PRESENT] = item != Py_None};
    const double size = item == Py_None ? 0 : measure(item, request, 0, row);
    if (size == DECLINED) return false;
    for (Py_ssize_t place = 0; place < width; place++) {
        const unsigned char column = columns[place];
        const bool is_total = column == NORM || column == NONFINITE;
        if (column < SPARE && (size || column == PRESENT || (is_total && item != Py_None))) {
            memcpy(cells + place * sizeof(double), row + column, sizeof(double));
        }
    }
    return true;
}

static PyObject *summarise(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *items, *column_bytes, *matrix;
    Request request;
    /* No `#` format: built with the headers of Python 3.13 or later, one fails on 3.12 and earlier. */
    if (!PyArg_ParseTuple(arguments, "OSY(O!OOO!)", &items, &column_bytes, &matrix, &PyFrozenSet_Type,
                          &request.array_types, &request.tensor_type, &request.parameter_type, &PyDict_Type,
                          &request.dtypes)) {
        return NULL;
    }
    const char *columns = PyBytes_AsString(column_bytes);
    const Py_ssize_t width = PyBytes_Size(column_bytes);
    request.with_fingerprint = memchr(columns, FINGERPRINT, width) != NULL;
    const Py_ssize_t count = PySequence_Size(items), row_bytes = width * sizeof(double);
    if (count < 0) return NULL;
    if (PyByteArray_Size(matrix) != count * row_bytes) {
        return PyErr_Format(PyExc_ValueError, "expected a float64 for each item and column");
    }
    PyObject *declined = PyList_New(0);
    for (Py_ssize_t index = 0; declined && index < count; index++) {
        PyObject *item = PySequence_GetItem(items, index);
        bool done = item && write_row(item, &request, columns, width, PyByteArray_AsString(matrix) + index * row_bytes);
        Py_XDECREF(item);
        if (done) continue;
        if (PyErr_ExceptionMatches(PyExc_RuntimeError) || PyErr_ExceptionMatches(PyExc_OverflowError)) PyErr_Clear();
        PyObject *number = PyErr_Occurred() ? NULL : PyLong_FromSsize_t(index);
        if (!number || PyList_Append(declined, number) < 0) Py_CLEAR(declined);
        Py_XDECREF(number);
    }
    return declined;
}

static PyMethodDef methods[] = {
    {"summarise", summarise, METH_VARARGS, "Fill a row of the matrix for each item, and return the rows declined."},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    for (int name = 0; name < NAMES; name++) {
        if (!(names[name] = PyUnicode_InternFromString(NAME_TEXTS[name]))) return NULL;
    }
    for (int i = 0; i < SAMPLE; i++) weights[i] = 1 + fmod(i * 0.6180339887498949, 1);
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "INTERFACE", 2) < 0) Py_CLEAR(module);
    return module;
}
