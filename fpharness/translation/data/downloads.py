"""Find the files that a recipe names: in a data folder, in the cache, or by downloading them."""

import hashlib
import os
import re
from pathlib import Path, PurePosixPath

from filelock import FileLock

from fpharness.errors import InputError, RunError
from fpharness.observer import Observer
from fpharness.storage import atomically, cache_folder, remove, sha256_of, write_file
from fpharness.translation.data.formats.files import MEMBER, split_member
from fpharness.translation.data.settings import DataSettings, Download

TEST_SET = "sacrebleu:"  # as in sacrebleu:wmt14/full:en-de:src
_TIMEOUT_SECONDS = 30


def _hash_file_of(path: Path) -> Path:
    return path.with_name(path.name + ".sha256")


def _recorded(path: Path) -> str | None:
    """Return the hash that was recorded at a file's first download. It is recorded only if the recipe gives none."""
    text = _hash_file_of(path).read_text("latin-1").strip() if _hash_file_of(path).is_file() else ""
    return text if re.fullmatch("[0-9a-f]{64}", text) else None


class Locator:
    """Turns the names in a recipe's file lists into paths. ``hashes`` collects the SHA-256 of each download."""

    def __init__(self, settings: DataSettings, observer: Observer) -> None:
        self._observer = observer
        self._downloads = {download.name: download for download in settings.downloads}
        self._folders = [Path(folder) for folder in (settings.dir, os.environ.get("FPHARNESS_DATA")) if folder]
        self._found: dict[str, Path] = {}
        self.hashes: dict[str, str] = {}

    def locate(self, name: str) -> str:
        if not name:
            raise InputError("A data file's name is empty. Give a path, or clear the key, as in --set data.test=none.")
        if name.startswith(TEST_SET):
            return str(self._test_set(name))
        path, member = split_member(name)
        if path in self._downloads:
            if path not in self._found:
                self._found[path] = self._obtain(self._downloads[path])
            found = self._found[path]
        else:
            found = Path(path) if Path(path).exists() else self._in_folders(path, by_basename=False) or Path(path)
        return f"{found}{MEMBER}{member}" if member else str(found)

    def _in_folders(self, name: str, by_basename: bool = True) -> Path | None:
        """Look for the file in the data folders. With ``by_basename``, also try the last part of its name alone."""
        names = (name, PurePosixPath(name).name) if by_basename else (name,)
        return next((folder / each for folder in self._folders for each in names if (folder / each).is_file()), None)

    def _offline_hint(self, name: str) -> str:
        place = self._folders[0] / name if self._folders else f"DIR/{name}, then add --data-dir DIR"
        return f"To work offline, put that file at {place}."

    def _obtain(self, download: Download) -> Path:
        expected = download.sha256.lower() if download.sha256 else None
        if path := self._in_folders(download.name):
            self.hashes[download.name] = found = sha256_of(path)
            if expected and found != expected:
                raise InputError(
                    f"{path} is not the file that the recipe pins: its SHA-256 is {found}, not {expected}. "
                    f"Replace it with {download.url}"
                )
            return path

        key = expected or hashlib.sha256(download.url.encode()).hexdigest()
        path = cache_folder("downloads") / f"{key[:16]}-{PurePosixPath(download.name).name}"
        with FileLock(cache_folder("locks") / path.name):
            cached_hash = sha256_of(path) if path.is_file() else None
            if cached_hash is None or cached_hash != (expected or _recorded(path)):
                cached_hash = self._download(download, path, cached_hash)
        self.hashes[download.name] = cached_hash
        return path

    def _download(self, download: Download, path: Path, cached_hash: str | None) -> str:
        """Download a file that is missing from the cache or has the wrong hash there, and return its hash."""
        recorded = None if download.sha256 else _recorded(path)
        if cached_hash:
            self._observer.note(f"{path} may be damaged, so it is being downloaded again.")
        with atomically(path) as draft:
            found = self._fetch(download, draft)
            # If the download matches the cached file, only the recorded hash was damaged.
            if recorded and found not in (recorded, cached_hash):
                raise RunError(
                    f"{download.url} has changed: its first download had the SHA-256 {recorded}, and this one has "
                    f"{found}. To accept it, delete {_hash_file_of(path)}"
                )
            remove(path)
        if not download.sha256 and found != recorded:
            remove(_hash_file_of(path))
            write_file(_hash_file_of(path), found + "\n")
            self._observer.note(f"The recipe has no hash for {download.name}. Recorded its SHA-256: {found}")
        return found

    def _fetch(self, download: Download, path: Path) -> str:
        """Download the file to ``path``, check it against the recipe's hash if there is one, and return its hash."""
        import requests

        def failure(cause: str) -> RunError:
            return RunError(f"Could not download {download.url}: {cause}. {self._offline_hint(download.name)}")

        task = f"Downloading {download.name}"
        try:
            with requests.get(download.url, stream=True, timeout=_TIMEOUT_SECONDS) as response, path.open("wb") as file:
                if not response.ok:
                    raise failure(f"the server answered {response.status_code}")
                total = int(response.headers.get("content-length", 0))
                for chunk in response.iter_content(2**16):
                    file.write(chunk)
                    if file.tell() < total or not total:
                        self._observer.progress(task, file.tell(), total or None)
        except (requests.RequestException, ValueError):
            raise failure("the connection failed or broke off") from None
        self._observer.progress(task, 1, 1)
        found = sha256_of(path)
        if download.sha256 and found != download.sha256.lower():
            raise failure(f"the downloaded file does not have the SHA-256 {download.sha256.lower()}")
        return found

    def _test_set(self, name: str) -> Path:
        """Return one side of a test set that sacrebleu downloads and checks by itself."""
        from sacrebleu.dataset import DATASETS

        test_set, pair, side = [*name.removeprefix(TEST_SET).split(":"), "", ""][:3]
        if test_set not in DATASETS or pair not in DATASETS[test_set].langpairs or side not in ("src", "ref"):
            raise InputError(f"sacrebleu has no {name}. Write it as in sacrebleu:wmt14/full:en-de:src, or :ref.")
        plain = f"sacrebleu/{test_set.replace('/', '_')}.{pair}.{side}"
        if path := self._in_folders(plain):
            return path
        dataset = DATASETS[test_set]
        try:
            return Path(dataset.get_source_file(pair) if side == "src" else dataset.get_reference_files(pair)[0])
        except (OSError, SystemExit):  # sacrebleu exits when a download fails
            raise RunError(
                f"Could not download {test_set}. `sacrebleu -t {test_set} -l {pair} --echo {side}` writes it on a "
                f"machine with a network. {self._offline_hint(plain)}"
            ) from None
