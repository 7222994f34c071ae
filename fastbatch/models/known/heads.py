"""What the stock heads of transformers 4.57 and 5.27 read. A family is a class's name without its suffix."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Classifiers and heads for multiple choice that read only the first column and real tokens.
FIRST_TOKEN = _names("""
    Albert Bart Bert BigBird BigBirdPegasus Camembert ConvBert Data2VecText Deberta DebertaV2 DistilBert Electra Ernie
    Esm Esmc EuroBert Gte IBert JinaEmbeddingsV3 LayoutLM LayoutLMv3 LED Lilt Longformer Luke MarkupLM MBart
    MegatronBert MobileBert ModernBert ModernVBert MPNet Mra MT5 Mvp NomicBert Nystromformer PLBart RemBert Roberta
    RobertaPreLayerNorm RoCBert RoFormer SqueezeBert T5 Tapas Ultrabert UltraVBert UMT5 XLMRoberta XLMRobertaXL Xmod
    Yoso
""")
# Classifiers that read the last id that is not the pad's. Those that run the generic `forward` need no entry.
LAST_TOKEN = _names("""
    Bloom CTRL Falcon Gemma3 GPT2 GPTBigCode GPTJ GPTNeo GPTNeoX ModernBertDecoder Mpt OpenAIGPT OPT Qwen3_5 Qwen4 Zamba
    Zamba2
""")
# Heads that can read padded places, or that match labels with places in a way of their own, in either version.
READS_ALL_PLACES = _names("""
    BambaForCausalLM Blip2ForConditionalGeneration BltForCausalLM BrosSpadeELForTokenClassification
    ConvBertForMultipleChoice CpmAntForCausalLM CsmDepthDecoderForCausalLM CsmForConditionalGeneration
    DiaForConditionalGeneration ElectraForMultipleChoice FlaubertWithLMHeadModel Florence2ForConditionalGeneration
    FSMTForConditionalGeneration GitForCausalLM GradiumPhononTTSForConditionalGeneration
    HiggsAudioV2ForConditionalGeneration InstructBlipForConditionalGeneration InstructBlipVideoForConditionalGeneration
    MoonshineForConditionalGeneration MoshiForCausalLM MusicgenForCausalLM MusicgenForConditionalGeneration
    MusicgenMelodyForCausalLM MusicgenMelodyForConditionalGeneration NllbMoeForConditionalGeneration
    PerceiverForMaskedLM PocketTTSForConditionalGeneration ProphetNetForCausalLM ProphetNetForConditionalGeneration
    Qwen2AudioForConditionalGeneration RoFormerForMultipleChoice SeamlessM4Tv2TextToUnitForConditionalGeneration
    SwitchTransformersForConditionalGeneration VibeVoiceForConditionalGeneration XLMWithLMHeadModel XLNetLMHeadModel
""")
# Heads that give their stock loss and gradient from one line of the labelled places, whatever the config.
SKIPS_LOGITS = {
    "ForCausalLM": _names("""
        Afmoe Apertus Apertus1p5Text Arcee AriaText AXK1 AXK2 BailingHybrid Bart Beam BigBird BigBirdPegasus BioGpt
        BitNet Blenderbot BlenderbotSmall Bloom Camembert CodeGen Cohere Cohere2 Cohere2Moe CohereCompass Cwm
        Data2VecText Dbrx DeepseekV2 DeepseekV3 DeepseekV32 DeepseekV4 DiffLlama Doge Dory Dots1 Dots3Note Electra Emu3
        Ergo Ernie Ernie4_5 Ernie4_5_Moe Exaone4 ExaoneMoe Falcon FalconH1 FalconMamba FlexOlmo Flint Fuyu Gemma Gemma2
        Gemma3 Gemma3n Gemma4 Gemma4Unified Glm Glm4 Glm4Moe Glm4MoeLite GlmMoeDsa GPTBigCode GPTJ GPTNeo GPTNeoX
        GPTNeoXJapanese GptOss Granite GraniteMoe GraniteMoeHybrid GraniteMoeShared GraniteMoeSWA GraniteSWA Helium
        HrmText HunYuanDenseV1 HunYuanMoEV1 HyperCLOVAX HYV3 HYV4 Inkling Inkling2 Inkling2Loop Jais2 Jamba JetMoe
        KimiLinear Kolibri1 Kolibri1_1 Laguna LaraMini Lfm2 Lfm2Moe Lfm3 Llama Llama4 LongcatFlash Mamba Mamba2 Marian
        MBart MegatronBert Mellum MiMoV2Flash MiniCPM3 MiniCPM5Moe MiniMax MiniMaxM2 MiniMaxM3VL Ministral Ministral3
        Mistral Mistral4 Mixtral Mllama ModernBertDecoder Mpt Mvp NanoChat Nemotron NemotronH Olmo Olmo2 Olmo3 Olmoe
        OlmoHybrid OPT Pegasus Persimmon Phi Phi3 Phi4Multimodal Phimoe PLBart Qwen2 Qwen2Moe Qwen3 Qwen3_5 Qwen3_5Moe
        Qwen3Moe Qwen3Next Qwen4 Qwen4Exp Qwen4Moe RecurrentGemma RemBert Roberta RobertaPreLayerNorm RoCBert RoFormer
        Rwkv SeedOss SmolLM3 SolarOpen StableLm Starcoder2 TrOCR VaultGemma Whisper XGLM XLMRoberta XLMRobertaXL Xmod
        Youtu Zamba Zamba2 Zaya
    """),
    "LMHeadModel": _names("Bert CTRL GPT2 OpenAIGPT"),
    "ForMaskedLM": _names("""
        Albert Bert BigBird Camembert ConvBert Data2VecText Deberta DebertaV2 DistilBert Electra Ernie Esm Esmc EuroBert
        Funnel Gte IBert JinaEmbeddingsV3 LayoutLM Longformer Luke MegatronBert MobileBert ModernVBert MPNet Mra NeoMME
        NomicBert Nystromformer RemBert Roberta RobertaPreLayerNorm RoCBert RoFormer SqueezeBert Tapas Ultrabert
        UltraVBert XLMRoberta XLMRobertaXL Xmod Yoso
    """),
    "ForConditionalGeneration": _names("""
        Apertus1p5 Aria AudioFlamingo3 AyaVision Bart BigBirdPegasus Blenderbot BlenderbotSmall Canary Chameleon
        Cohere2Vision CohereAsr CohereAsrV2 CohereCompass Cosmos3Edge Cosmos3Omni DeepseekOcr2 DeepseekVL
        DeepseekVLHybrid Dots3Note Emu3 Ernie4_5_VLMoe Exaone4_5_ FastVlm FunAsrNano Gemma4 Gemma4Unified Glm46V Glm4v
        Glm4vMoe Glm5Next GlmAsr GlmOcr GotOcr2 Granite4Vision GraniteDocling HunYuanVL HyperCLOVAXVisionV2 HYV4VL
        Idefics2 Idefics3 Inkling Inkling2 Inkling2Loop InternVL Janus Kimi_K25 LED Lfm2Vl Lfm3Vl LightOnOcr Llava
        LlavaNext LlavaNextVideo LlavaOnevision LlavaOnevision15 LongT5 M2M100 MBart MiniCPMOcr MiniCPMV4_6 MiniCPMV4_7
        MiniMaxM3Sparse Mistral3 MistralLarge4 Mllama Molmo2 Molmo3 MossTranscribeDiarize MT5 MuseGlimmer MuseSpark
        MusicFlamingo Mvp Nemotron3_5Transcribe OmniASR Ovis2 Ovis2_5 PaddleOCRVL PaliGemma Pegasus PegasusX
        PerceptionLM PLBart Pop2Piano QianfanOCR Qwen2_5_VL Qwen2_5OmniThinker Qwen2VL Qwen3_5 Qwen3_5Moe Qwen3ASR
        Qwen3OmniMoeThinker Qwen3VL Qwen3VLMoe Qwen4 Qwen4Exp Qwen4Moe SmolVLM Speech2Text Step3p7 T5 T5Gemma T5Gemma2
        Udop UMT5 UnlimitedOcr VibeVoiceAsr VideoLlama3 VideoLlava VipLlava Whisper
    """),
}
# In transformers 4 these select logits by the attention mask, or leave the labels to other code.
SKIPS_LOGITS_FROM_5 = {
    "ForMaskedLM": _names("ModernBert"),
    "ForConditionalGeneration": _names("Gemma3 Gemma3n Voxtral"),
}
