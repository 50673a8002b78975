"""Pretrained transformers are federated, and what they leave is loaded by plain transformers and peft."""

from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
import transformers
from helpers import record_of, refusal, train
from safetensors.torch import load_file
from task_files import notes, pairs, saved

import fedray
from fedray.data.tokens import Tokenizer

BERT = "google/bert_uncased_L-2_H-128_A-2"
PYTHIA = "EleutherAI/pythia-14m"
TUNING = {"clients": 2, "partition": "iid", "local": {"optimizer": "adamw", "lr": 0.003, "batch_size": 8}}


def on_hub(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    return f"hf/{name}"


def scored_rows(run, frame):
    return frame.loc[pd.read_csv(run.folder / "predictions.csv")["row"]]


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["whole", "lora"])
def test_bert_classifies_and_its_files_load_without_fedray(lora):
    frame = notes(120)
    run = train({**TUNING, "data": saved(frame), "model": on_hub(BERT), "lora": lora, "rounds": 4})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=3)
    if lora:
        model = peft.PeftModel.from_pretrained(model, run.folder / "adapter")
    else:
        model.load_state_dict(load_file(run.folder / "model.safetensors"))
    texts = scored_rows(run, frame)["text"].tolist()
    inputs = transformers.AutoTokenizer.from_pretrained(BERT)(texts, padding=True, return_tensors="pt")
    wanted = model.eval()(**inputs).logits.softmax(1).detach().double()
    for table in (pd.read_csv(run.folder / "predictions.csv"), run.predict(texts)):
        torch.testing.assert_close(torch.tensor(table[["heart", "lung", "skin"]].to_numpy()), wanted, atol=1e-4, rtol=0)
    assert run["test_accuracy"] > 0.85


@pytest.mark.parametrize("freeze_a", [False, True])
def test_only_adapters_travel_and_their_perplexity_is_that_of_plain_peft(freeze_a):
    frame = notes(40)[["text"]]
    lora = {"rank": 4, "freeze_a": freeze_a}
    run = train({**TUNING, "data": saved(frame), "model": on_hub(PYTHIA), "lora": lora, "rounds": 1})
    base = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, run.folder / "adapter").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(PYTHIA)
    texts = [tokenizer(text, return_tensors="pt").input_ids for text in scored_rows(run, frame)["text"]]

    def perplexity():
        losses = [model(tokens, labels=tokens).loss.item() * (tokens.numel() - 1) for tokens in texts]
        return torch.tensor(sum(losses) / sum(tokens.numel() - 1 for tokens in texts)).exp().item()

    assert run["test_perplexity"] == pytest.approx(perplexity(), rel=1e-3)
    with model.disable_adapter():
        assert run["test_perplexity"] < perplexity()
    trained = sum(tensor.numel() for tensor in load_file(run.folder / "model.safetensors").values())
    assert run["bytes_up"] == run["bytes_down"] == 2 * 4 * trained < 1e6
    assert sum(path.stat().st_size for path in run.folder.rglob("*")) < 3e6
    scored = run.predict(scored_rows(run, frame))
    assert (scored["loss"] @ scored["tokens"]) / scored["tokens"].sum() == pytest.approx(run["test_loss"], rel=1e-3)


def test_a_folder_holds_a_gpt2_that_is_tuned_on_prompts_and_resumes():
    tokenizer = transformers.AutoTokenizer.from_pretrained(on_hub(PYTHIA).removeprefix("hf/"))
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=2, n_positions=32)
    for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained("tiny")
    methods = {"schedule": "fedasync", "weighting": "fedvg", "compression": "topq"}
    settings = {**TUNING, **methods, "data": saved(pairs(40)), "model": "hf/tiny", "lora.rank": 2}
    whole = train({**settings, "rounds": 3})
    assert record_of(fedray.resume(train(settings).folder, {"rounds": 3}, quiet=True)) == record_of(whole)
    assert sum("lora_B" in name for name in load_file(whole.folder / "model.safetensors")) == 4
    classifier = train({**TUNING, "data": saved(notes()), "model": "hf/tiny", "lora.rank": 2})
    alone, in_company = (classifier.predict(["rash", *others]) for others in ([], ["the a cough wheeze"]))
    assert alone["skin"][0] == pytest.approx(in_company["skin"][0], abs=1e-6)


def test_a_model_that_reads_ahead_or_is_absent_is_refused():
    texts = {"data": saved(notes()[["text"]]), "clients": 2}
    assert "must be causal" in refusal({**texts, "model": on_hub(BERT)})
    assert "512 tokens at most" in refusal({**texts, "model": on_hub(BERT), "data.max_tokens": 600})
    assert "Could not load hf/./absent" in refusal({**texts, "model": "hf/./absent"})


def save_masked_bert(folder, layers=1):
    """Such a model has no pooler. Its tokenizer knows a few words."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "rash", "cough", "pulse"]
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": layers}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    return tokenizer


def test_a_pooler_that_the_base_lacks_is_saved_with_the_adapters():
    tokenizer = save_masked_bert("masked")
    tokenizer.save_pretrained("masked")
    run = train({**TUNING, "data": saved(notes(40)), "model": "hf/masked", "lora.rank": 2, "rounds": 1})
    base = transformers.AutoModelForSequenceClassification.from_pretrained("masked", num_labels=3)
    model = peft.PeftModel.from_pretrained(base, run.folder / "adapter").eval()
    wanted = model(**tokenizer(["rash cough"], return_tensors="pt")).logits.softmax(1)[0].tolist()
    assert run.predict(["rash cough"]).loc[0, ["heart", "lung", "skin"]].tolist() == pytest.approx(wanted, abs=1e-6)


def test_a_folder_that_is_not_whole_is_refused():
    settings = {"data": saved(notes(40)), "clients": 2, "model": "hf/broken"}
    save_masked_bert("broken", layers=2)
    assert "has no tokenizer" in refusal(settings)
    save_masked_bert("shallow").save_pretrained("broken")
    Path("shallow/model.safetensors").replace("broken/model.safetensors")
    assert "lack bert.encoder.layer.1" in refusal(settings)
    Path("broken/model.safetensors").write_text("version https://git-lfs")
    assert "not a whole file" in refusal(settings)


def test_a_prompt_that_is_cut_keeps_the_token_that_starts_a_text():
    tokenizer = save_masked_bert("started")
    tokenizer.bos_token = "[CLS]"
    tokenizer.save_pretrained("started")
    prompt = "rash rash rash \ud83d cough"  # It has half an emoji too.
    (tokens,), _, cut = Tokenizer(f"hf/{Path('started').absolute()}", 4).encode_pairs([prompt], ["pulse"])
    assert (tokenizer.convert_ids_to_tokens(tokens), cut) == (["[CLS]", "cough", "[SEP]", "pulse"], 1)
