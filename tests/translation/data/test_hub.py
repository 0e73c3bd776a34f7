"""Loading a model by name: the Hub's errors, from a local mock server, and one real download."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from fpharness.errors import InputError, RunError
from fpharness.observer import SILENT
from fpharness.translation.data.hub import locate_config, locate_model
from fpharness.translation.recipe.files import load_recipe
from fpharness.translation.stored.translator import build_engine
from fpharness.translation.training.pretrained.loading import fetch, pinned

REFUSALS = {
    "gated": (401, "GatedRepo"),
    "missing": (401, "RepoNotFound"),
    "moved": (404, "RevisionNotFound"),
    "empty": (404, "EntryNotFound"),
}


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = next(answer for name, answer in REFUSALS.items() if f"/someone/{name}" in self.path)
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def own_hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/gated", "is gated"),
        ("someone/missing", "no model of that name"),
        ("someone/moved", "no revision v2"),
        ("someone/empty", "no config.json"),
        ("./no/such/folder", "There is no folder"),
    ],
)
def test_each_refusal_has_its_own_message(own_hub, name, message):
    with pytest.raises(InputError, match=message):
        locate_config(name, "v2")


def test_without_a_network_the_message_offers_a_folder(own_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(RunError, match="name a folder"):
        locate_config("someone/missing", None)


def test_t5_small_gives_the_greedy_translations_of_generate():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name, prefix = "google-t5/t5-small", "translate English to German: "
    try:
        folder = locate_model(name, None, SILENT)
    except (InputError, RunError) as error:
        pytest.skip(f"needs {name} from the Hugging Face Hub. {error}")
    recipe = pinned(load_recipe(None, {"model.pretrained": name, "data.source_prefix": prefix, "search.beam_size": 1}))
    assert recipe.model.revision == folder.name and len(folder.name) == 40
    lines = ["The house is wonderful.", "Two children, both in red coats, wait for the 9:15 bus.", "Thank you!"]
    ours = build_engine(recipe, *fetch(recipe, SILENT), torch.device("cpu")).translate(lines)

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSeq2SeqLM.from_pretrained(folder)
    batch = tokenizer([prefix + line for line in lines], padding=True, return_tensors="pt")
    assert ours == tokenizer.batch_decode(model.generate(**batch, max_new_tokens=60), skip_special_tokens=True)
    assert ours[0] == "Das Haus ist wunderbar."
