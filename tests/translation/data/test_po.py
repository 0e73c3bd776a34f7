import pytest
from corpora import sides, table, zipped

from fpharness.errors import InputError

MESSAGES = r"""
#: menu.c:1
msgctxt "verb"
msgid "Open"
msgstr "Öffnen"

msgctxt "adjective"
msgid "Open"
msgstr "Geöffnet"

#, fuzzy, c-format
#| msgid "Shut"
msgid "Close"
msgstr "Schließlich"

msgid "Not yet"
msgstr ""

msgid ""
"A \"long\" mes"
"sage,\n"
"wrapped"
msgstr "Eine lange\tMel"
"dung"

#~ msgid "Gone"
#~ msgstr "Weg"

msgid "One file"
msgid_plural "%d files"
msgstr[0] "Eine Datei"
msgstr[1] "%d Dateien"
#:
"""
PAIRS = [
    ("Open", "Öffnen"),
    ("Open", "Geöffnet"),
    ('A "long" message, wrapped', "Eine lange Meldung"),
    ("One file", "Eine Datei"),
    ("%d files", "%d Dateien"),
]


def catalogue(messages=MESSAGES, charset="UTF-8", plural="n != 1"):
    fields = ("Language: de", f"Content-Type: text/plain; charset={charset}", f"Plural-Forms: plural={plural};")
    header = "".join(f'"{field}\\n"\n' for field in fields)
    return f'# A comment\n#, fuzzy\nmsgid ""\nmsgstr ""\n{header}{messages}'.encode(charset)


@pytest.mark.parametrize("charset", ["UTF-8", "ISO-8859-1", "UTF-16"])
def test_a_catalogue_gives_its_translated_messages(charset):
    assert table(catalogue(charset=charset), "de.PO", notes=(notes := [])) == PAIRS
    assert "fuzzy or untranslated, 2 in all" in notes[0]


def test_a_catalogue_can_be_archived_and_read_in_reverse():
    assert table(zipped({"de.po": catalogue()}), "x.zip", columns="de,en") == [(t, s) for s, t in PAIRS]


def test_the_singular_goes_with_the_form_for_one():
    forms = 'msgid "A day"\nmsgid_plural "Days"\nmsgstr[0] "Keine"\nmsgstr[1] "Einer"\nmsgstr[2] "Viele\u2028Tage"\n'
    found = table(catalogue(forms, plural="n==0 ? 0 : n==1 ? 1 : 2"), "x.po")
    assert found == [("Days", "Keine"), ("A day", "Einer"), ("Days", "Viele Tage")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (catalogue()[:-8], "line 39: this is not a complete gettext string"),
        (catalogue('msgid "A"\nmsgstr ""\n'), "holds no pairs"),
        (catalogue('msgstr "A"\n'), "not a valid gettext catalogue"),
    ],
    ids=["cut short", "template", "no message"],
)
def test_a_catalogue_without_whole_messages_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        table(content, "x.po")


def test_a_catalogue_is_not_taken_for_one_side():
    with pytest.raises(InputError, match="holds both sides"):
        sides(catalogue(), catalogue(), ".po")
