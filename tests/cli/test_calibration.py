"""Calibration files as users save them."""

import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from ascend_zoo.cli.quantize import calibration
from ascend_zoo.cli.quantize.calibration import cut_samples, read_texts

TEXTS = [
    "今天的天气很好，我们一起去公园散步，然后回家做饭。",
    "The quick brown fox\u2028jumps.",
    "def f(x): return x  # 👩‍🎨 ✅",
]


def lines(record):
    return "\n\n".join(json.dumps(record(text), ensure_ascii=False) for text in TEXTS) + "\n\n"


FORMS = {
    "strings.jsonl": lines(str),
    "records.jsonl": lines(lambda text: {"id": "a7", "text": text}),
    "modelslim.jsonl": lines(lambda text: {"inputs_pretokenized": text}),
    "chats.jsonl": lines(lambda text: {"messages": [{"role": "user", "content": text}]}),
    "other.jsonl": lines(lambda text: {"question": text, "score": 3}),
    "misnamed.txt": lines(lambda text: {"text": text}),
    "strings.json": json.dumps([*TEXTS, ""], indent=2, ensure_ascii=False),
    "records.JSON": json.dumps([{"text": text} for text in TEXTS]),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_every_json_form_gives_the_same_texts(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FORMS[name], encoding, newline=newline)
    assert read_texts(tmp_path / name) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_text_is_one_text_without_its_blank_lines(tmp_path, encoding):
    rows = ["[1] 引言", *[TEXTS[0]] * 5, "    indented"]
    (tmp_path / "notes").write_text("\n" + "\n \n".join(rows) + "\n", encoding, newline="\r\n")
    assert read_texts(tmp_path / "notes") == ["\n".join(rows)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": oops}\n', "line 3, column 10, is not valid JSON"),
        ("a.jsonl", b'{"input_ids": [1, 2]}', "holds no text"),
        ("a.txt", b"\r\n\r\n", "holds no text"),
        ("a.json", b"", "holds no text"),
        ("a.parquet", b"PAR1" + bytes(range(256)) * 9, "is not Unicode text"),
        ("a.txt", TEXTS[0].encode("gbk"), "in UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_texts(tmp_path / name)


@pytest.fixture
def words():
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def test_long_texts_are_cut_to_what_the_model_takes(words):
    assert cut_samples(["a b c d e f g h", "i j", "k"], words, 6) == (["a b c ", "d e f ", "g h", "i j"], 10)
    with pytest.raises(ValueError, match="too short"):
        cut_samples(["k"], words, 6)


def test_a_large_file_is_thinned_over_its_whole_length(words, monkeypatch):
    monkeypatch.setattr(calibration, "MAX_TOKENS", 8)
    assert cut_samples([f"{n} x" for n in range(12)], words, 99) == (["0 x", "3 x", "6 x", "9 x"], 8)
