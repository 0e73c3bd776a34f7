"""Helpers that save small corpora in various formats, and read them back."""

import io
import tarfile
import zipfile
from pathlib import Path

from fpharness.translation.data.formats.readers import read_sides, read_table
from fpharness.translation.data.formats.reading import Reading
from fpharness.translation.data.settings import DataSettings

ANIMALS = {"dog": "Hund", "bird": "Vogel", "bear": "Bär", "wolf": "Wolf", "fox": "Fuchs", "tiger": "Tiger"}
ACTS = {"sleeps": "schläft", "eats": "frisst", "waits": "wartet", "plays": "spielt", "drinks": "trinkt"}
SENTENCES = [(f"The {a} {v} here.", f"Der {b} {w} hier.") for a, b in ANIMALS.items() for v, w in ACTS.items()]


def each(layout, pairs=SENTENCES):
    """Format one line per pair: {s} is the source, {t} the target, {i} the line number and {k} that number modulo 3."""
    return "".join(layout.format(i=i, k=i % 3, s=s, t=t) + "\n" for i, (s, t) in enumerate(pairs, 1))


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def table(content, name="corpus.tsv", notes=None, **settings):
    """Save a file that holds both sides, and return its pairs. A faulty row gives the name of its fault."""
    Path(name.split("::")[0]).write_bytes(content.encode() if isinstance(content, str) else content)
    rows = read_table(name, Reading(DataSettings(**settings), ([] if notes is None else notes).append))
    return [row.fault or (row.source, row.target) for row in rows]


def sides(source, target, suffix, **settings):
    """Save a source file and a target file, and return their pairs."""
    for name, content in (("source", source), ("target", target)):
        Path(name + suffix).write_bytes(content.encode() if isinstance(content, str) else content)
    rows = read_sides("source" + suffix, "target" + suffix, Reading(DataSettings(**settings), [].append))
    return [(row.source, row.target) for row in rows]


def as_parquet(records):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer := io.BytesIO(), compression="zstd")
    return buffer.getvalue()


def xlsx(**sheets):
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()
