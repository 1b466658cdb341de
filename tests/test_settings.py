import pytest

from event_recorder.errors import SettingError
from event_recorder.masking import mask_arguments
from event_recorder.schema import Channel, channel_names
from event_recorder.selection import Handlers
from event_recorder.settings import VARIABLES, Settings, from_variables, parse_level, parse_tags


@pytest.mark.parametrize(
    ("level", "names"),
    [
        (1, "events data output"),
        (" 2 ", "events data output state optim"),
        ("3", "events data output state optim grads updates"),
        ("Grads , 1", "events data output grads"),
        (Channel.OPTIM, "events optim"),
    ],
)
def test_levels(level, names):
    assert channel_names(parse_level(level)) == tuple(names.split())


def test_values_as_people_type_them():
    typed = {"": " Yes ", "_MAX_SIZE": "1.5 gb", "_PRINT": "Trace, PROGRESS:20", "_SAVE": " 1, 50 - 52", "_EVERY": " 5"}
    settings = from_variables({f"IGNITE_DEV_DEBUG{name}": value for name, value in typed.items()})
    assert (settings.enabled, settings.max_size, settings.every.number, str(settings.save)) == (
        True,
        1_500_000_000,
        5,
        "1,50-52",
    )
    assert (settings.printing.trace, settings.printing.progress_every) == (True, 20)


@pytest.mark.parametrize("variable", [name for name in VARIABLES if not name.endswith(("_DIR", "_STATE"))])
def test_a_bad_value_gives_one_warning_and_the_default(variable, capsys):
    assert from_variables({variable: "../#9-1"}) == Settings()
    (line,) = capsys.readouterr().err.splitlines()
    assert f"warning: {variable}: '../#9-1' is not" in line


@pytest.mark.parametrize(
    ("text", "chosen"),
    [
        ("all", True),
        ("log_*", True),
        ("log", False),
        ("nothing; trainer : log_loss @ epoch_completed # 1,5-9", True),
        ("evaluator:log_loss", False),
        ("log_loss@COMPLETED", False),
        ("ALL#1-6", False),
    ],
)
def test_choosing_handlers(text, chosen):
    assert bool(Handlers.parse(text).matching("trainer", "log_loss", "EPOCH_COMPLETED", 7)) is chosen


def test_secrets_on_the_command_line_are_masked():
    given = [
        "--hf-token",
        "a",
        "--API_KEY=b",
        "db.password=c",
        "--tokenizer",
        "bert",
        "--max_tokens=5",
        "--use-secret",
        "--lr",
        "1",
    ]
    assert mask_arguments(given) == ["--hf-token", "***", "--API_KEY=***", "db.password=***", *given[4:]]


@pytest.mark.parametrize(
    ("given", "tags"),
    [
        (" lr = 0.1, baseline ,", {"lr": "0.1", "baseline": ""}),
        ("betas=(0.9,0.99),note=a=b", {"betas": "(0.9,0.99)", "note": "a=b"}),
        (["baseline", "sizes=1,2"], {"baseline": "", "sizes": "1,2"}),
        ({"lr": 0.1, "amp": True, "clip": float("inf")}, {"lr": 0.1, "amp": True, "clip": "inf"}),
    ],
)
def test_tags(given, tags):
    assert parse_tags(given) == tags


@pytest.mark.parametrize("given", ["=3", 7, {"note": "x" * 501}, [f"t{n}" for n in range(101)]])
def test_bad_tags_are_refused(given):
    with pytest.raises(SettingError):
        parse_tags(given)


def test_inspecting_and_saving_on_error():
    settings = from_variables({"IGNITE_DEV_DEBUG_INSPECT": "50-52, 100", "IGNITE_DEV_DEBUG_SAVE": " Error"})
    assert [iteration in settings.inspect for iteration in (49, 51, 100)] == [False, True, True]
    assert (settings.save, settings.describe()["inspect"]) == ("error", "50-52,100")
