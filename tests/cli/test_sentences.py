"""In a file with a word on each line, a row is a sentence."""

import gzip

import pytest

import fastbatch as fb

SENTENCES = [text.split() for text in ('" we won 1-0 today', "# 1 again", "1 text", "#yes it is 3.5 , he said")]
EXPECTED = fb.report([*map(len, SENTENCES)]).to_dict() | {"unit": "words"}


def written(line, between="\n", before=""):
    return between.join(
        before + "".join(line.format(word=word, number=number) + "\n" for number, word in enumerate(words, 1))
        for words in SENTENCES
    )


@pytest.mark.parametrize("flags", [[], ["--text", "1"]], ids=str)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", written("{word}\tO")),
        ("a.conll", written("{word}\tO", "\t\n")),
        ("a.conll", written("{word} _ _ O", before="# id 7f\tdomain=en\n").replace("# _ _", "#1 _ _")),
        ("a.conll", written("{number}\t{word}\t_\tNOUN")),
        ("a.iob2", written("{number}\t{word}\tO", before="# sent_id = 1\n")),
        ("a.bio.gz", written("{word} O", "\n\n").replace("\n", "\r\n")),
        ("train.txt", "-DOCSTART- -X- -X- O\n\n" + written("{word} NN I-NP O")),
        ("train.tsv", written("{word}\tO")),
        ("eng.testa", written("{word} NN I-NP O")),
    ],
    ids=range(9),
)
def test_each_sentence_is_a_row(tmp_path, report, name, content, flags):
    (tmp_path / name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    assert report(tmp_path / name, *flags) == EXPECTED


def test_a_folder_of_them_is_read(tmp_path, report):
    (tmp_path / "train.conll").write_text(written("{word}\tO"))
    assert report(tmp_path) == EXPECTED


def test_the_user_can_say_what_a_line_is(tmp_path, report):
    (path := tmp_path / "a.txt").write_text(written("{word} O"))
    assert report(path, "--no-conll")["rows"] == EXPECTED["tokens"]
    path.write_text(written("{word}"))
    assert report(path)["rows"] == EXPECTED["tokens"]
    assert report(path, "--conll") == EXPECTED


@pytest.mark.parametrize("content", ["a b\n\nc d\n\ne f\n\ng h\n", "a b\nc d e\n\nf g\nh i\n"])
def test_lines_of_text_stay_rows(tmp_path, report, content):
    (tmp_path / "a.txt").write_text(content)
    assert report(tmp_path / "a.txt")["rows"] == 4
