"""Tables that an earlier release wrote and this one does not. They stay readable under their stored names.

A table that stays keeps all its columns. To drop one, retire the table and give its successor another name.
"""

from typing import cast

from event_recorder.schema.definitions import Channel, Column, Kind, Table

#: Each column is `name:kind`, or just `name` if it holds text.
_COLUMNS = {
    "attention": "model layer operation location length:int sees_next:float call_seq:int",
    "cpu_times": "running_ns:int waiting_ns:int",
    "dropout_calls": "model layer function location p:float",
    "epoch_weights": "model parameter requires_grad:bool mean:float std:float fingerprint:float call_seq:int",
    "failed_batches": "during count:int indices:ints",
    "failed_layers": "model layer type location inputs",
    "kept_graphs": "alive:int location",
    "label_overlaps": "training_pass:int evaluation_pass:int path unseen_classes:int unseen_samples:int",
    "loss_operations": (
        "operation location shape:ints axis:int source source_location source_axis:int input_shape:ints "
        "other_shape:ints other_has_graph:bool averaged:bool batch_size:int input_min:float input_max:float "
        "call_seq:int"
    ),
    "memory_samples": "moment host_bytes:float device_bytes:float",
    "metric_computations": (
        "metric metric_id:int status event total_resets:int total_updates:int total_computations:int updates:int "
        "examples:int epochs:int fed_by:ints discarded:int running:bool references:int not_reset untransformed_at "
        "location"
    ),
    "model_inputs": (
        "model layer type location path shape:ints dtype has_graph:bool min:float max:float mean:float std:float "
        "nonfinite:int fingerprint:float rows_differ:bool call_seq:int"
    ),
    "nonfinite_samples": "path indices:ints",
    "restores": "restored restored_id:int progress:int location",
    "sample_overlaps": "training_pass:int evaluation_pass:int shared:int shared_indices:int",
    "sample_repeats": (
        "pass_id:int path holds shape:ints by_index:bool compared:int changed:int recognised:int relabelled:int"
    ),
    "setup_collectives": "call location status duration_ns:int",
    "singular_operations": "model layer operation location parameter",
    "state_loads": (
        "role target model_id:int file weights weights_after matched:int missing:int unexpected:int missing_keys "
        "unexpected_keys renamed:int head_missing:bool aliased:bool location"
    ),
    "weight_changes": (
        "optimizer optimizer_id:int model parameter dtype step:int location weight_rms:float update_rms:float "
        "drift_rms:float moved:float call_seq:int"
    ),
}


def _table(name: str, columns: str) -> Table:
    kinds = {column.partition(":")[0]: column.partition(":")[2] or "text" for column in columns.split()}
    is_grouped = kinds.pop("call_seq", None) is not None
    own = tuple(Column(column, cast(Kind, kind), "") for column, kind in kinds.items())
    return Table(name, Channel.EVENTS, "", own, grouped=is_grouped)


TABLES = tuple(_table(name, columns) for name, columns in _COLUMNS.items())
