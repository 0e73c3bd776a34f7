import shlex

import pytest

from fpharness.run.masking import masked, masked_words


@pytest.mark.parametrize(
    ("command", "secret"),
    [
        ("--hf-token {}", "abc"),
        ("--hub_token={}", "abcdefgh"),
        ("--token {}", "letmein"),
        ("--password {}", "'two words'"),
        ("--db_password {}", "123456"),
        ("--apiKey {}", "hunter"),
        ("--comet-key {}", "a1b2c3d4e5"),
        ("env WANDB_API_KEY={} python train.py", "0123abcd"),
        ("env AWS_SECRET_ACCESS_KEY={} python train.py", "wJalr/K7MDENG"),
        ("logger.neptune.api_token={}", "abc"),
        ("--data https://me:{}@example.org/a.zip", "pa55"),
        ("--repo https://{}@example.org/a.git", "a1b2c3d4e5f6"),
        ("--data 'https://example.org/a?x=1&sig={}&y=2'", "q%2Fz"),
        ("--data 'https://example.org/a?X-Amz-Signature={}'", "0a1b2c3d4e"),
        ("--header 'Authorization: Bearer {}'", "abcdefghij"),
        ("""--config '{{"api_key": "{}"}}'""", "abcd1234efgh"),
        ("""--config '{{"password": "{}"}}'""", "hunter"),
        ("bash -c 'python train.py --token {} --lr 1'", "letmein"),
        ("{}", "hf_" + "NotReal" * 4),
    ],
)
def test_a_secret_is_masked_and_nothing_else(command, secret):
    masks = shlex.split(command.format("***"))
    assert masked_words(shlex.split(command.format(secret))) == masked_words(masks) == masks


def test_ordinary_options_stay():
    words = shlex.split(
        "python train.py --max-tokens 40960000 --tokenizer sentencepiece_unigram --eos-token '<|endoftext|>' "
        "--sort-key validation_loss --text_key=content --use_auth_token True --token --lr 1 --author me --out {out} "
        "--sigma=0.1 --data https://example.org/a@b --model sk-learn --name 'basic transformer' --key-dim 64"
    )
    assert masked_words(words) == words


def test_text_that_quotes_a_secret_of_the_command_is_masked():
    assert masked("401 for letmein.", ["--token", "letmein"]) == "401 for ***."
