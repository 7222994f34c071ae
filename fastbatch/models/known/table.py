"""The one list of known code. What is not here, or in `heads.py`, keeps its padding unless the user forces it.

An entry stands for a module or a class and for all that is inside it. Read the code before you add one.
"""

_TUNERS = """adalora boft bone c3a delora fourierft gralora hira hra ia3 ln_tuning loha lokr lora miss mixed oft
    randlora road shira trainable_tokens vblora vera waveft tuners_utils lycoris_utils _buffer_dict"""
_SENTENCE_MODULES = """base.model base.modules base.losses sentence_transformer.model sentence_transformer.losses
    sentence_transformer.modules.pooling sentence_transformer.modules.dropout sentence_transformer.modules.layer_norm
    sentence_transformer.modules.weighted_layer_pooling cross_encoder.model cross_encoder.losses sparse_encoder
    SentenceTransformer losses models.Transformer models.Pooling models.Dense models.Normalize models.Router
    cross_encoder.CrossEncoder"""
# Layers that treat all tokens alike or read only real ones, wrappers of those, and the functions that they hold.
LAYERS = (
    *("transformers", "trl", "accelerate", "deepspeed", "liger_kernel", "bitsandbytes", "fastbatch"),
    *("kernels", "flash_attn", "fla", "causal_conv1d", "mamba_ssm"),
    *("peft.peft_model", "peft.mixed_model", "peft.utils", *(f"peft.tuners.{name}" for name in _TUNERS.split())),
    *(f"sentence_transformers.{name}" for name in _SENTENCE_MODULES.split()),
    *("torch.distributed", "torch.nn.parallel", "torch._dynamo", "torch.nn.utils.parametrize"),
    *("torch.nn.utils.parametrizations._WeightNorm", "torch.nn.modules.module", "torch.nn.modules.container"),
)
FUNCTIONS = (*LAYERS, "sentence_transformers", "torch", "contextlib", "functools", "builtins", "typing_extensions")
# torch's own layers that take each place by itself. Its others are known only inside another library's layer.
TORCH_LAYERS = frozenset(
    {"Linear", "LayerNorm", "RMSNorm", "Embedding", "Dropout", "Identity", "GELU", "ReLU", "SiLU", "Tanh", "Sigmoid"}
    | {"LeakyReLU", "ELU", "SELU", "CELU", "Mish", "ReLU6", "Softplus", "Hardswish", "Hardtanh"}
    | {"CrossEntropyLoss", "BCEWithLogitsLoss", "MSELoss"}
)
# How the names of the kinds of LoRA begin that treat all tokens alike. PEFT keeps them in a layer, beside its modules.
LORA_VARIANTS = "Dora", "Arrow", "QALora", "BdLora", "ALora", "Monteclora"
# These repack their weights when they evaluate on a CPU, so the check leaves them in training mode.
CHECKED_IN_TRAINING_MODE = ("bitsandbytes",)

# These gather weights, record outputs, or change each token by itself.
HOOKS = (
    *("transformers.modeling_utils", "transformers.utils", "peft.utils", "peft.peft_model", "peft.mixed_model"),
    *("transformers.integrations", "transformers.trainer_utils", "transformers.distributed", "trl", "accelerate"),
    *("deepspeed", "torch.distributed", "torch.utils.module_tracker", "torch.nn.utils.prune", "fastbatch"),
    "torch.nn.utils.weight_norm",
)
# A graph may leave out these hooks' Python: they only mark a tensor as needing a gradient, or record outputs.
HOOKS_IN_GRAPHS = "transformers.modeling_utils", "transformers.utils", "peft.utils", "peft.peft_model"
# How the names of rates end by which Python, and not the device, draws whether a layer runs.
DRAWN_ON_HOST = "layerdrop", "module_dropout", "rank_dropout"
# By these PEFT hands its layers an argument for each row of the batch. A line has no rows, so no override helps.
ROW_HOOKS = ("peft.tuners",)
# Parts of the names of transformers' own attention functions.
ATTENTIONS = "eager", "sdpa", "flash", "flex"

# Trainers whose losses read labelled or real places only.
TRAINERS = (
    *("transformers", "sentence_transformers", "trl.trainer.base_trainer"),
    *(f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "reward", "kto", "grpo", "rloo")),
)
# A subclass may replace the methods whose names hold one of these words. They never see a training pass's outputs.
HARMLESS_METHODS = (
    *("__", "dataloader", "sampler", "dataset", "collator", "column", "batch_samples", "optimizer", "scheduler"),
    *("decay", "save", "load", "checkpoint", "hub", "model_card", "evaluat", "callback", "floating_point_ops"),
)
HARMLESS_METHOD_NAMES = "train", "predict", "log", "log_metrics"
# How the names of sentence-transformers' losses begin that do not give each text to one model as it is.
LOSSES_WITH_OWN_PASSES = "Cached", "MegaBatch", "ContrastiveTensionLoss", "Denoising"
# Methods that take a model's outputs and hand on only those of real tokens: module, class and method.
READERS = (
    ("transformers.pipelines", "TokenClassificationPipeline", "forward"),
    ("transformers.pipelines", "FillMaskPipeline", "forward"),
    ("sentence_transformers", "SentenceTransformer", "encode"),
    ("sentence_transformers", "SparseEncoder", "encode"),
)
