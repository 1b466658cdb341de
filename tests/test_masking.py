"""Secrets are hidden in every form that they come in, and what merely sounds like one is not."""

import pytest

from event_recorder.masking import mask_arguments


@pytest.mark.parametrize(
    "arguments",
    [
        ["--token", "hunter2"],
        ["--env=HF_TOKEN=hunter2"],
        ["-e", "AWS_SECRET_ACCESS_KEY=hunter2"],
        ["--config", '{"logger": {"apiKey": "hunter2"}}'],
        ["--set", "mlflow.password", "hunter2"],
        ["--store", "redis://me:hunter2@cache:6379/0"],
        ["--store", "postgres://me:ab/hunter2+c@host/db"],
        ["--url", "https://example.org/data?access_token=hunter2&page=2"],
        ["--header", "Authorization: Bearer hunter2"],
    ],
    ids=" ".join,
)
def test_a_secret_is_masked_and_the_rest_stays(arguments):
    masked = mask_arguments([*arguments, "--lr", "0.1"])
    assert "hunter2" not in " ".join(masked)
    assert masked[-2:] == ["--lr", "0.1"]


def test_the_tokens_of_a_text_are_no_secret():
    arguments = ["--token_loss", "0.5", "--pad_token", "<pad>", "--max-tokens=512", "--tokenizer", "bpe"]
    arguments += ["--model", "https://host:8080/models/bert@main"]
    assert mask_arguments(arguments) == arguments
