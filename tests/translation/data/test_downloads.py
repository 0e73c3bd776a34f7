import hashlib
import io
import json
import tarfile
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from runs import sets, summary

from fpharness.errors import RunError
from fpharness.observer import Observer
from fpharness.translation.data.demo import demo_corpus
from fpharness.translation.data.downloads import Locator
from fpharness.translation.data.settings import DataSettings

CONTENT = "".join(f"sentence {i}\tSatz {i}\n" for i in range(9000)).encode()
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves ``files`` on loopback, and counts the requests."""
    monkeypatch.setenv("FPHARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("FPHARNESS_DATA", raising=False)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests += 1
            body = served.files.get(self.path)
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"") + 100 * (self.path == "/cut")))
            self.end_headers()
            self.wfile.write(body or b"")

        def log_message(self, *arguments):
            pass

    served = HTTPServer(("127.0.0.1", 0), Handler)
    served.files, served.requests = {"/good": CONTENT, "/wrong": b"a\tb\n", "/cut": CONTENT[:999]}, 0
    served.url = f"http://127.0.0.1:{served.server_port}"
    threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
    yield served
    served.shutdown()
    served.server_close()


def recipe(url):
    Path("r.toml").write_text(
        f'[data]\ntrain = "set/c.tsv"\n[[data.downloads]]\nname = "set/c.tsv"\nurl = "{url}"\nsha256 = "{SHA256}"\n'
    )
    return "r.toml"


def test_a_download_is_cached_once(cli, server):
    for _ in range(2):
        assert json.loads(cli("check", recipe(f"{server.url}/good"), "--json").out)["train"]["kept"] == 9000
    assert server.requests == 1


def test_a_download_reports_its_progress(server):
    class Recording(Observer):
        def progress(self, task, done, total):
            shares.append(done / total)

    shares = []
    Locator(DataSettings(downloads=[{"name": "c", "url": f"{server.url}/good"}]), Recording()).locate("c")
    assert 0 < shares[0] < shares[1] < shares[-1] == 1


@pytest.mark.parametrize(("path", "cause"), [("/missing", "404"), ("/wrong", "SHA-256"), ("/cut", "broke off")])
def test_a_failed_download_leaves_nothing_and_says_which_file_to_put_where(cli, server, path, cause):
    message = cli("check", recipe(server.url + path), status=1).err
    assert cause in message and server.url + path in message and "DIR/set/c.tsv" in message
    assert not list(Path("cache/downloads").iterdir())


def test_a_data_folder_supplies_the_file_offline_and_is_checked(cli, server, monkeypatch):
    Path("data/set").mkdir(parents=True)
    Path("data/set/c.tsv").write_bytes(CONTENT)
    cli("check", recipe(f"{server.url}/good"), "--data-dir", "data")
    monkeypatch.setenv("FPHARNESS_DATA", "data")
    cli("check", "r.toml")
    Path("data/set/c.tsv").write_bytes(CONTENT + b"a\tb\n")
    assert "not the file that the recipe pins" in cli("check", "r.toml", status=2).err
    assert server.requests == 0


def reproduce_on_stand_ins(cli, server, recipe, *assignments):
    text, pairs = cli("recipes", recipe).out, [*demo_corpus()["val"][:40], ("Not in Latin-1: €", "Nicht: €")]
    data = tomllib.loads(text)["data"]
    for download, source in zip(data["downloads"], data["train_src"], strict=True):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
            for side, language in enumerate(("en", "de")):
                content = "".join(pair[side].replace(" ", "\r", 1) + "\n" for pair in pairs).encode()
                info = tarfile.TarInfo(source.split("::")[1][:-2] + language)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
        server.files["/" + download["name"]] = buffer.getvalue()
        text = text.replace(download["url"], f"{server.url}/{download['name']}")
    Path("wmt.toml").write_text(text)
    Path("data/sacrebleu").mkdir(parents=True)
    for name in ("wmt13", "wmt15", "wmt16", "wmt14_full"):
        for side, kind in enumerate(("src", "ref")):
            Path(f"data/sacrebleu/{name}.en-de.{kind}").write_text("".join(pair[side] + "\n" for pair in pairs[:3]))

    small = sets("model.hidden_size=16", "precision.init_scale=64", *assignments)
    return cli("reproduce", "wmt.toml", "--data-dir", "data", "--out", "run", *small, status=4)


def test_the_base_transformer_runs_whole_on_stand_in_archives(cli, server):
    small = ("model.layers=1", "model.feed_forward=16", "train.max_updates=6", "validation.every=1")
    outcome = reproduce_on_stand_ins(cli, server, "transformer-base", *small)
    assert "123 read, 123 used. Validation: 3. Test: 3." in outcome.err and "27.3" in outcome.out
    assert "average of 5 checkpoints" in summary("run")["scored_weights"]
    assert summary("run")["test"]["signatures"]["bleu_moses_split"].endswith("-de-split")


def test_the_wmt_recipe_runs_whole_on_stand_in_archives(cli, server):
    outcome = reproduce_on_stand_ins(cli, server, "wmt16-gnmt", "train.epochs=2")
    assert "3 not latin1" in outcome.err and "Validation: 6. Test: 3." in outcome.err
    assert "case:lc|eff:no|tok:intl" in summary("run")["test"]["signatures"]["bleu_intl_lc"]
    recorded = tomllib.loads(Path("run/recipe.toml").read_text())["data"]["downloads"]
    assert all(d["sha256"] == hashlib.sha256(server.files["/" + d["name"]]).hexdigest() for d in recorded)


def locate(server, **more):
    settings = DataSettings(downloads=[{"name": "c", "url": f"{server.url}/good", **more}])
    return Path(Locator(settings, Observer()).locate("c"))


@pytest.mark.parametrize(
    ("pinned", "content", "record"),
    [(True, b"a\tb\n", None), (False, b"a\tb\n", None), (False, b"a\tb\n", b""), (False, None, b"0" * 64)],
    ids=["pinned", "recorded", "both damaged", "the record damaged"],
)
def test_a_damaged_download_is_fetched_again(server, pinned, content, record):
    pin = {"sha256": SHA256} if pinned else {}
    path = locate(server, **pin)
    for file, damaged in ((path, content), (Path(f"{path}.sha256"), record)):
        if damaged is not None:
            file.write_bytes(damaged)
    assert locate(server, **pin).read_bytes() == locate(server, **pin).read_bytes() == CONTENT
    assert server.requests == 2


def test_a_file_that_has_changed_since_its_first_download_is_refused_until_accepted(server):
    (path := locate(server)).unlink()
    server.files["/good"] = b"a\tb\n"
    with pytest.raises(RunError, match=r"has changed.*delete .*c\.sha256"):
        locate(server)
    Path(f"{path}.sha256").unlink()
    assert locate(server).read_bytes() == b"a\tb\n"
