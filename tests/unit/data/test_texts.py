import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from task_files import notes, pairs, saved

from fedray import InputError
from fedray.data.readers import sources
from fedray.data.split import Draws, Split
from fedray.data.text_data import TextSplit
from fedray.data.tokens import Tokenizer
from fedray.settings.loading import load


def read(path, **settings):
    loaded = load({"data.name": path, **settings})
    return sources.load(loaded.data, loaded.reading)


def batch(tokens, first_targets):
    rows = np.arange(len(tokens))
    split = TextSplit.of(Split(np.empty(0), rows, rows), tokens, first_targets, vocabulary=258)
    return [tensor.tolist() for tensor in split.batch(split.values, rows, Draws(), torch.device("cpu"))]


def test_the_built_in_tokenizers_by_hand():
    assert Tokenizer("bytes", 3).encode(["aé", "abcd"]) == ([[98, 196, 170], [98, 99, 100]], 1)
    words = [1 + zlib.crc32(word.encode()) % 32767 for word in ("no", "rash", ".", "肺")]
    assert Tokenizer("words", 9).encode(["No  RASH.肺"]) == ([words], 0)


def test_each_position_predicts_the_next_token_and_padding_predicts_nothing():
    assert batch([[5, 6, 7], [8]], [1, 1]) == [[[5, 6, 7], [8, -100, -100]], [[6, 7, -100], [-100] * 3]]


def test_only_the_response_and_its_end_are_predicted():
    tokens, prompt_lengths, cut = Tokenizer("bytes", 9).encode_pairs(["a"], ["bc"])
    assert (tokens, cut) == ([[98, 11, 99, 100, 257]], 0)
    assert batch(tokens, prompt_lengths)[1] == [[-100, 99, 100, 257, -100]]


def test_a_long_prompt_loses_its_start_and_never_crowds_the_response_out():
    assert Tokenizer("bytes", 6).encode_pairs(["abcdefg"], ["x"]) == ([[102, 103, 104, 11, 121, 257]], [4], 1)
    assert Tokenizer("bytes", 6).encode_pairs(["abcdefg"], ["xxxxx"]) == ([[103, 104, 11, 121, 121, 121]], [3], 1)


def test_the_columns_decide_the_task():
    assert read(saved(notes())).task == "classification"
    assert read(saved(notes()), task="language").task == "language"
    assert read(saved(notes()[["text"]])).task == "language"
    assert read(saved(notes().assign(label=np.arange(90) / 7))).task == "regression"
    assert read(saved(pairs())).has_prompts


def test_every_way_to_save_texts_gives_the_same_data():
    frame = notes()
    frame.loc[0, "text"] = 'She said: "no,\nnever"; path\tlabel'
    frame.loc[1, "text"] = "path"
    frame.to_json("lines.jsonl", orient="records", lines=True)
    frame.to_excel("book.xlsx", index=False)
    frame.to_csv("semicolons.csv", sep=";", index=False)
    frame.set_axis(["Report", "Organ"], axis=1).to_csv("own.csv", index=False)
    clean = read(saved(frame)).fingerprint
    assert {read(name).fingerprint for name in ("lines.jsonl", "book.xlsx", "semicolons.csv")} == {clean}
    assert read("own.csv", **{"data.columns": {"text": "Report", "label": "Organ"}}).fingerprint == clean


def test_an_empty_text_and_texts_that_are_cut_are_named():
    with pytest.raises(InputError, match="line 92: text is empty"):
        read(saved(pd.concat([notes(), pd.DataFrame({"text": [" "], "label": ["skin"]})])))
    longer = (notes()["text"].str.split().map(len) > 4).sum()
    assert f"{longer} texts are cut to 4 tokens" in " ".join(read(saved(notes()), **{"data.max_tokens": 4}).notes)


def test_a_line_of_a_text_is_not_taken_for_the_header():
    frame = notes()
    frame.loc[0, "text"] = "Findings\nPath\nNone seen"
    assert read(saved(frame)).inputs == "text"


def test_a_record_that_reads_as_its_title_is_kept():
    frame = pd.DataFrame({"text": ["Text", *notes()["text"]]})
    assert sum(map(len, read(lambda: frame).splits.values())) == 91


def test_a_named_prompt_wins_over_a_column_of_text():
    path = saved(pairs().rename(columns={"prompt": "question"}).assign(text="both"))
    assert read(path, **{"data.columns": {"prompt": "question"}}).has_prompts


def test_texts_that_would_train_on_nothing_or_for_another_task_are_refused():
    with pytest.raises(InputError, match="no column named label"):
        read(saved(notes().rename(columns={"label": "labels"})))
    with pytest.raises(InputError, match="no next one to predict"):
        read(saved(pd.DataFrame({"text": list("ab" * 20)})))
    Path("t.jsonl").write_text('{"text": "a cough"}\n{"text": NaN, "site": "lyon"}\n')
    with pytest.raises(InputError, match="line 2: text is empty"):
        read("t.jsonl")
