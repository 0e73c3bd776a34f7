import io
import json
import sys
import tracemalloc
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from corpora import SENTENCES, each, table, tarred, xlsx, zipped

from fpharness.errors import InputError
from fpharness.translation.data.formats.readers import read_aligned, read_table
from fpharness.translation.data.formats.reading import Reading
from fpharness.translation.data.settings import DataSettings

UNIT = '<tu><tuv xml:lang="de-DE"><seg>{t}</seg></tuv><tuv xml:lang="EN-us"><note>n</note><seg>{s}</seg></tuv></tu>'
DOCUMENT = (
    '<doc id="d{i}"><src lang="en"><p><seg id="1">{s}</seg></p></src><hyp lang="de" system="x"><p><seg id="1">Falsch'
    '</seg></p></hyp><ref lang="de" translator="A"><p><seg id="1">{t}</seg></p></ref></doc>'
)


def tmx(units, prolog='<!DOCTYPE tmx SYSTEM "tmx14.dtd">'):
    return f'<?xml version="1.0"?>\n{prolog}<tmx><header srclang="en-US"/><body>\n{units}</body></tmx>'


def xliff(units):
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2"><file source-language="en" target-language="de">'
        f"<body><group>{units}</group></body></file></xliff>"
    )


def xliff2(units):
    return (
        f'<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de"><file>{units}</file></xliff>'
    )


def hugging_face(pairs):
    return [{"id": str(i), "translation": {"en": s, "de": t}} for i, (s, t) in enumerate(pairs)]


def parquet(pairs):
    times = pyarrow.array(range(len(pairs)), pyarrow.timestamp("ns"))
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(hugging_face(pairs)).append_column("at", times), buffer := io.BytesIO()
    )
    return buffer.getvalue()


def arrow(pairs):
    data = pyarrow.Table.from_pylist(hugging_face(pairs))
    with pyarrow.ipc.new_stream(buffer := io.BytesIO(), data.schema) as writer:
        writer.write_table(data)
    return buffer.getvalue()


FILES = {
    "memory.tmx": lambda pairs: tmx(each(UNIT, pairs)),
    "utf16.tmx": lambda pairs: tmx(each(UNIT, pairs)).encode("utf-16"),
    "job.xlf": lambda pairs: xliff(each("<trans-unit><source>{s}</source><target>{t}</target></trans-unit>", pairs)),
    "job.xliff": lambda pairs: xliff2(
        each("<unit><segment><source>{s}</source><target>{t}</target></segment></unit>", pairs)
    ),
    "wmttest.xml": lambda pairs: f"<dataset><collection>{each(DOCUMENT, pairs)}</collection></dataset>",
    "line.json": lambda pairs: json.dumps(hugging_face(pairs)),
    "utf16.json": lambda pairs: json.dumps(hugging_face(pairs), indent=2, ensure_ascii=False).encode("utf-16"),
    "wrapped.json": lambda pairs: json.dumps({"version": 1, "data": hugging_face(pairs)}),
    "lists.json": lambda pairs: json.dumps([["en", "de"], *pairs]),
    "jq.json": lambda pairs: "\n".join(json.dumps(record, indent=2) for record in hugging_face(pairs)),
    "nested.jsonl": lambda pairs: each('{{"source": {{"text": "{s}"}}, "target": {{"text": "{t}"}}}}', pairs),
    "train.parquet": parquet,
    "data.arrow": arrow,
    "book.xlsx": lambda pairs: xlsx(
        Notes=[["Read me"]], Pairs=[["My list"], [], ["No.", "English", "German"], *([7, *pair] for pair in pairs)]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_its_pairs_by_itself_or_in_an_archive(name):
    content = FILES[name](SENTENCES)
    assert table(content, name) == table(zipped({name: content, "README": "a\tb"}), "x.zip") == SENTENCES


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_short_is_refused(name):
    with pytest.raises(InputError, match=name):
        table(FILES[name](SENTENCES)[:-45], name)


def test_no_more_of_a_longer_json_array_is_held_at_once():
    def peak(count):
        content = json.dumps([(f"{i} {'words ' * 100}", f"{i} {'Worte ' * 100}") for i in range(count)])
        Path("x.json").write_text(content)
        tracemalloc.start()
        rows = read_table("x.json", Reading(DataSettings(), [].append))
        assert sum(1 for _ in rows) == count
        held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return held

    peak(2)  # warm up, so that imports are not measured
    assert peak(2100) - peak(1100) < 1000 * 200  # a pair has 1,200 characters


@pytest.mark.parametrize(
    "content",
    [
        tmx(
            UNIT.format(
                s='Press <bpt i="1">&lt;b></bpt>A &amp; <hi>B</hi><ept i="1">&lt;/b></ept><ph>&lt;br/></ph>now',
                t="<![CDATA[Drück]]> <!-- c --><ph>{1}</ph>jetzt",
            )
        ),
        xliff(
            '<trans-unit translate="no"><source>Logo</source></trans-unit><trans-unit><source>Press <g id="1">A &amp; '
            'B</g><x ctype="lb"/>now</source><target><bx/>Drück <mrk mtype="term">jetzt</mrk><ex/></target>'
            "<alt-trans><source>Other</source><target>Anderes</target></alt-trans></trans-unit>"
        ),
        xliff(
            '<trans-unit><source>Unsplit</source><seg-source><mrk mtype="seg" mid="1">Press A &amp; B now</mrk>'
            '</seg-source><target><mrk mtype="seg" mid="1">Drück <mrk mtype="x-sdl-deleted">nie </mrk>jetzt</mrk>'
            "</target></trans-unit>"
        ),
        xliff2(
            '<unit><originalData><data id="d">&lt;b></data></originalData><segment><source>Press <pc>A &amp; B</pc> '
            "<ph/>now</source><target>Drück jetzt</target></segment><ignorable><source> </source></ignorable></unit>"
        ),
    ],
    ids=["TMX", "XLIFF 1.2", "Trados", "XLIFF 2"],
)
def test_inline_codes_are_removed_and_their_text_is_kept(content):
    assert table(content, "x.xml") == [("Press A & B now", "Drück jetzt")]


def test_a_third_language_or_a_second_reference_must_be_chosen():
    french = tmx(each(UNIT.replace("</tu>", '<tuv xml:lang="fr"><seg>Le {i} dort.</seg></tuv></tu>')))
    second = DOCUMENT.replace("</doc>", '<ref lang="de" translator="B"><seg id="1">Satz {i}.</seg></ref></doc>')
    for content, columns in ((french, "en,de"), (f"<dataset>{each(second)}</dataset>", "en,de:A")):
        with pytest.raises(InputError, match=r"data\.columns"):
            table(content, "x.xml")
        assert table(content, "x.xml", columns=columns) == SENTENCES


def test_xml_expands_its_own_entities_and_never_an_external_one():
    Path("secret.txt").write_text("Secret")
    Path("outside.dtd").write_text('<!ENTITY x "Secret">')
    unit = UNIT.format(s="A &x; b", t="C d")
    assert table(tmx(unit, '<!DOCTYPE tmx [<!ENTITY x "own">]>'), "x.tmx") == [("A own b", "C d")]
    for prolog in ('<!DOCTYPE tmx [<!ENTITY x SYSTEM "secret.txt">]>', '<!DOCTYPE tmx SYSTEM "outside.dtd">'):
        with pytest.raises(InputError, match=r"line 3.*external entities are never read"):
            table(tmx(unit, prolog), "x.tmx")


def test_a_workbooks_shared_strings_are_read_and_one_of_several_sheets_must_be_named():
    with zipfile.ZipFile(io.BytesIO(xlsx(One=[["x", "y"]], Two=SENTENCES))) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    kind = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    listed = b'<Override PartName="/xl/sharedStrings.xml" ContentType="%s"/></Types>' % kind
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace(b"</Types>", listed)
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    parts["xl/sharedStrings.xml"] = (
        f"<sst {space}><si><t>Ein_x000D_ Hund</t><rPh><t>no</t></rPh></si>"
        "<si><r><t>A </t></r><r><t>dog</t></r></si></sst>"
    )
    parts["xl/worksheets/sheet1.xml"] = (
        f'<worksheet {space}><sheetData><row r="3"><c r="B3" t="s"><v>1</v></c><c r="D3" t="s"><v>0</v></c></row>'
        "</sheetData></worksheet>"
    )
    with pytest.raises(InputError, match=r"Name one, as in 'x\.xlsx::One'"):
        table(zipped(parts), "x.xlsx")
    assert table(zipped(parts), "x.xlsx::One") == [("A dog", "Ein Hund")]
    assert table(zipped(parts), "x.xlsx::Two") == SENTENCES


@pytest.mark.parametrize(("name", "library"), [("train.parquet", "pyarrow"), ("book.xlsx", "openpyxl")])
def test_a_missing_library_gets_the_command_that_installs_it(monkeypatch, name, library):
    content = FILES[name](SENTENCES)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=f"pip install {library}"):
        table(content, name)


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_an_opus_archive_needs_its_direction(pack):
    members = {"README": "A corpus,\tfree\n", "B.de-en.de": each("{t}"), "B.de-en.en": each("{s}")}
    members |= {"B.de-en.ids": each("de/1.xml.gz\ten/1.xml.gz\ts{i} s1\ts{i}"), "B.de-en.xml": "<?xml?><cesAlign/>"}
    content = pack({name: text.encode() for name, text in members.items()})
    with pytest.raises(InputError, match=r"en: B\.de-en\.en\n.*data\.columns=de,en or =en,de"):
        table(content, "de-en.txt.zip")
    assert table(content, "de-en.txt.zip", columns="en,de") == SENTENCES


def test_members_named_for_their_sides_need_no_direction():
    members = {"train.id": each("web\teng\tdeu"), "train.trg": each("{t}"), "train.src": each("{s}")}
    assert table(zipped(members), "x.zip") == SENTENCES


def aligned(source, target):
    Path("source").write_text(source, encoding="utf-8"), Path("target").write_text(target, encoding="utf-8")
    return [row[1:3] for row in read_aligned("source", "target", DataSettings())]


ONE_SIDED = {
    "WMT's SGML": '<refset setid="t">\n<DOC docid="d">\n<p>\n'
    + each("<seg id={i}>\n{{{i}}} </seg>")
    + "</DOC></refset>",
    "IWSLT's XML": '<?xml version="1.0"?>\n<mteval><srcset><doc><title>A & B</title>'
    + each('<seg id="{i}">{{{i}}}</seg>'),
    "IWSLT 2014": each("<url>http://a.example/{i}</url>\n<talkid>{i}</talkid>\n<title>A title</title>\n{{{i}}}"),
    "IWSLT 2017": each('<doc docid="{i}">\n<speaker>A</speaker>\n{{{i}}}\n<reviewer href="x">B</reviewer>\n</doc>'),
}


@pytest.mark.parametrize("form", ONE_SIDED)
def test_tagged_sides_give_their_sentences(form):
    assert aligned(*(ONE_SIDED[form].format("", *side) for side in zip(*SENTENCES, strict=True))) == SENTENCES


def test_wmts_xml_gives_its_source_or_its_reference_as_a_side():
    assert aligned(*[FILES["wmttest.xml"](SENTENCES)] * 2) == SENTENCES


def test_sgml_keeps_bare_signs_and_resolves_entities():
    segment = '<srcset><seg id="1">R&D&copy < 5 &amp; &quot;x&#34;</seg></srcset>'
    assert aligned(segment, "Plain\n") == [('R&D&copy < 5 & "x"', "Plain")]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ('<refset><doc docid="b"><seg id="1">x</seg><doc docid="a"><seg id="1">y</seg>', "in the same order"),
        ('<refset><doc docid="a"><seg id="2">x</seg><doc docid="b"><seg id="1">y</seg>', "in the same order"),
        ('<refset>\n<seg id="1">x\n<seg id="1">y</seg>', "line 2: this <seg> has no </seg>"),
        (tmx(""), "holds both sides"),
        ('<?xml version="1.0"?>\n<document><s>x</s></document>', "XML of a kind that cannot be read"),
    ],
)
def test_sides_that_cannot_be_paired_are_refused(target, message):
    with pytest.raises(InputError, match=message):
        aligned('<srcset><doc docid="a"><seg id="1">v</seg><doc docid="b"><seg id="1">w</seg>', target)


@pytest.mark.parametrize(("layout", "doubt"), [("0.{i}", "begins with numbers"), ("{s}\t{t}", "has columns")])
def test_a_side_that_is_not_sentences_gets_a_warning(layout, doubt):
    Path("odd").write_text(each(layout), encoding="utf-8"), Path("good").write_text(each("{t}"), encoding="utf-8")
    assert len(list(read_aligned("odd", "good", DataSettings(), note=(notes := []).append))) == len(SENTENCES)
    assert len(notes) == 1 and notes[0].startswith("Warning: odd") and doubt in notes[0]
