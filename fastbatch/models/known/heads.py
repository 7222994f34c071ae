"""What transformers' stock heads read of a backbone's outputs. A family is a class's name without its suffix."""

FIRST_TOKEN = frozenset(
    [
        "Albert",
        "Bert",
        "Camembert",
        "DebertaV2",
        "DistilBert",
        "Electra",
        "Esm",
        "ModernBert",
        "MPNet",
        "Roberta",
        "XLMRoberta",
    ]
)
LAST_TOKEN = frozenset(["Bloom", "Falcon", "GPT2", "GPTNeoX", "OPT"])
READS_ALL_PLACES: frozenset[str] = frozenset()
SKIPS_LOGITS = {
    "ForCausalLM": frozenset(
        [
            "Gemma",
            "Gemma2",
            "Gemma3",
            "GPTNeoX",
            "Llama",
            "Mistral",
            "Mixtral",
            "Phi",
            "Phi3",
            "Qwen2",
            "Qwen3",
            "Qwen3Moe",
        ]
    ),
    "LMHeadModel": frozenset(["GPT2"]),
    "ForMaskedLM": frozenset(["Bert", "DistilBert", "Roberta", "XLMRoberta"]),
    "ForConditionalGeneration": frozenset(["Bart", "MT5", "T5"]),
}
SKIPS_LOGITS_FROM_5: dict[str, frozenset[str]] = {}
