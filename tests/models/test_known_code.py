"""Other libraries' layers, hooks and pipelines gain under `unpad`, with no override and no warning."""

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate import hooks
from observed_runs import (
    assert_gains,
    assert_keeps_padding,
    assert_same_value,
    gradient_after,
    observe,
    observe_call,
    padded_batch,
)
from trainer_runs import tiny
from unknown_code import first_layer

import fastbatch as fb

WITH_LABELS, INPUTS = padded_batch("causal"), padded_batch("causal", labels=False)
LINEAR = {"target_modules": ["q_proj", "v_proj", "up_proj"]}
# name: (PEFT's config class without "Config", its options)
TUNERS = {
    "LoRA": ("Lora", {"target_modules": "all-linear"}),
    "DoRA": ("Lora", LINEAR | {"use_dora": True}),
    "LoRA on embeddings and logits": ("Lora", {"target_modules": ["embed_tokens", "lm_head"]}),
    "LoRA with modules_to_save": ("Lora", LINEAR | {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "LoRA with trainable tokens": ("Lora", LINEAR | {"trainable_token_indices": [5, 6, 7]}),
    "AdaLoRA": ("AdaLora", LINEAR | {"total_step": 10}),
    "IA3": ("IA3", LINEAR | {"feedforward_modules": ["up_proj"]}),
    "LoHa": ("LoHa", LINEAR),
    "LoKr": ("LoKr", LINEAR),
    "OFT": ("OFT", LINEAR | {"oft_block_size": 4}),
    "HRA": ("HRA", LINEAR),
    "VeRA": ("Vera", LINEAR | {"r": 4}),
    "VB-LoRA": ("VBLoRA", LINEAR | {"vector_length": 4, "num_vectors": 8}),
    "FourierFT": ("FourierFT", LINEAR | {"n_frequency": 20, "scaling": 1.0}),
    "layer norms": ("LNTuning", {"target_modules": ["input_layernorm"]}),
    "prompt tuning": ("PromptTuning", {"num_virtual_tokens": 3}),
    "P-tuning": ("PromptEncoder", {"num_virtual_tokens": 3, "encoder_hidden_size": 8}),
}


def causal(**changes):
    return tiny("ForCausalLM", "llama", use_cache=False, **changes).train()


def classifier():
    return tiny("ForSequenceClassification", "llama", num_labels=3, use_cache=False).eval()


def step(model):
    return gradient_after(model.train()(**WITH_LABELS).loss, model)


def row_logits(model):
    with torch.no_grad():
        return model(**INPUTS).logits


def tuned(model, kind, options, task="CAUSAL_LM"):
    """Moves the adapter's weights off their first values, with which most adapters do nothing."""
    model = peft.get_peft_model(model, getattr(peft, f"{kind}Config")(task_type=task, **options))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("name", TUNERS)
def test_pefts_tuners(name):
    assert_gains(*observe_call(lambda: tuned(causal(), *TUNERS[name]), step))


def test_a_classifier_with_lora_and_with_its_adapter_disabled():
    def both_logits(model):
        with model.disable_adapter():
            plain = row_logits(model)
        return torch.cat([plain, row_logits(model)])

    assert_gains(*observe_call(lambda: tuned(classifier(), "Lora", LINEAR, "SEQ_CLS").eval(), both_logits))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("PrefixTuning", {"num_virtual_tokens": 3}),
        ("Lora", LINEAR | {"alora_invocation_tokens": WITH_LABELS["input_ids"][5, 60:62].tolist()}),
    ],
    ids=["prefix tuning", "aLoRA"],
)
def test_tuners_that_go_by_a_tokens_place_give_the_stock_gradient(kind, options):
    assert_same_value(*observe_call(lambda: tuned(causal(), kind, options), step))


def test_velora_takes_a_mean_over_all_places_and_so_gets_the_stock_ones():
    options = LINEAR | {"velora_config": peft.tuners.lora.config.VeloraConfig(num_groups=4)}
    assert_same_value(*observe_call(lambda: tuned(causal(), "Lora", options), step))


def test_an_adapter_for_each_row_gives_the_stock_logits():
    def logits(model):
        return model(**INPUTS, adapter_names=["default", "__base__"] * 4).logits

    assert_same_value(*observe_call(lambda: tuned(classifier(), "Lora", LINEAR, "SEQ_CLS").eval(), logits))


def quantized(folder, **options):
    pytest.importorskip("bitsandbytes")
    causal(hidden_size=64, intermediate_size=64, head_dim=32, initializer_range=0.1).save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    model = peft.prepare_model_for_kbit_training(model, True, {"use_reentrant": False})
    return tuned(model, "Lora", LINEAR)


@pytest.mark.parametrize("repacks", [False, True], ids=["any CPU", "AVX512-BF16"])
def test_qlora(tmp_path, repacks):
    """With AVX512-BF16, bitsandbytes repacks a weight in place at its first pass in evaluation mode."""

    def make():
        models.append(quantized(tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4"))
        for part in models[-1].modules():
            if hasattr(part, "support_avx512bf16_for_cpu"):
                part.support_avx512bf16_for_cpu = repacks
        return models[-1]

    models = []
    assert_gains(*observe_call(make, step))
    for stock, ours in zip(*(model.parameters() for model in models), strict=True):
        assert torch.equal(ours, stock)


def test_int8_without_outliers(tmp_path):
    assert_gains(*observe_call(lambda: quantized(tmp_path, load_in_8bit=True, llm_int8_threshold=0.0), step), 2e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_its_hook_on_the_embeddings(reentrant):
    def make():
        model = causal()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        return tuned(model, "Lora", LINEAR)

    assert_gains(*observe_call(make, step))


def test_accelerates_hooks_that_align_devices():
    def make():
        hooks.attach_align_device_hook(model := causal(), execution_device="cpu")
        hooks.add_hook_to_module(model, hooks.AlignDevicesHook("cpu", io_same_device=True), append=True)
        return model

    assert_gains(*observe_call(make, step))


def test_accelerates_offloading():
    assert_gains(*observe_call(lambda: accelerate.cpu_offload(classifier(), torch.device("cpu")), row_logits))


def test_a_hook_of_the_users_that_accelerate_calls_is_unknown_code():
    class MixesRows(hooks.ModelHook):
        def post_forward(self, module, output):
            return output.roll(1, 0) if module.training else output

    def make():
        mlp = first_layer(model := causal()).mlp
        hooks.add_hook_to_module(mlp, hooks.AlignDevicesHook("cpu"))
        hooks.add_hook_to_module(mlp, MixesRows(), append=True)
        return model

    assert_keeps_padding(*observe_call(make, step), "MixesRows")


@pytest.mark.parametrize("unpads_first", [False, True])
def test_a_model_that_accelerate_prepares_for_mixed_precision(unpads_first):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        prepare = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare
        stock, ours = prepare(causal()), prepare(fb.unpad(causal())) if unpads_first else fb.unpad(prepare(causal()))
        assert_gains(observe(lambda: step(stock)), observe(lambda: step(ours)), 0.05)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


TEXTS = [" ".join(["a", "b", "c"][i % 3] for i in range(words)) for words in (100, 2, 7, 3, 1, 12, 4, 5)]


@pytest.fixture(scope="module")
def tokenizer(tokenizer_of):
    """BERT's, with few words, since the logits would take most of the time."""
    return tokenizer_of("bert").train_new_from_iterator(TEXTS, 20, show_progress=False)


def scores_in(result):
    if isinstance(result, dict):
        return result["scores"] if "scores" in result else [float(result["score"])]
    return [score for part in result for score in scores_in(part)] if isinstance(result, list) else [result]


def observe_pipeline(task, head, tokenizer, texts=TEXTS, **arguments):
    def scores(model):
        pipe = transformers.pipeline(task, model=model, tokenizer=tokenizer, device="cpu")
        return scores_in(pipe(texts, batch_size=8, **arguments))

    return observe_call(lambda: tiny(head, vocab_size=len(tokenizer)).eval(), scores)


@pytest.mark.parametrize(
    ("task", "head", "arguments"),
    [
        ("text-classification", "ForSequenceClassification", {}),
        ("zero-shot-classification", "ForSequenceClassification", {"candidate_labels": ["a", "b"]}),
        ("token-classification", "ForTokenClassification", {}),
        ("token-classification", "ForTokenClassification", {"aggregation_strategy": "simple"}),
        ("fill-mask", "ForMaskedLM", {"texts": [f"{text} [MASK]" for text in TEXTS]}),
    ],
    ids=["text", "zero-shot", "tokens", "entities", "fill-mask"],
)
def test_pipelines(tokenizer, task, head, arguments):
    assert_gains(*observe_pipeline(task, head, tokenizer, **arguments))


def test_a_pipeline_that_hands_out_padded_places_gives_the_stock_ones(tokenizer):
    assert_same_value(*observe_pipeline("feature-extraction", "", tokenizer))


def test_a_pipelines_own_postprocess_is_an_unknown_reader(tokenizer):
    class MeanLogit(transformers.TokenClassificationPipeline):
        def postprocess(self, all_outputs, **_):
            return float(all_outputs[0]["logits"].mean())

    runs = observe_call(
        lambda: tiny("ForTokenClassification", vocab_size=len(tokenizer)).eval(),
        lambda model: MeanLogit(model=model, tokenizer=tokenizer, device="cpu")(TEXTS, batch_size=8),
    )
    assert_keeps_padding(*runs, "output|logits|MeanLogit")
