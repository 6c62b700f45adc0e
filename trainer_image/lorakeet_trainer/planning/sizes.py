"""The model and dataset sizes that the memory plan depends on."""

from lorakeet.api.base import Record

UNPACKED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
"""Stored formats that are dequantized for training, each with its transformers config class."""


class TeacherProfile(Record):
    """The sizes that determine a teacher's memory use, besides `ModelProfile.second_model`."""

    quantization: str
    linear_weights: int
    """The part of `second_model` that quantization shrinks."""
    adapter_weights: int = 0
    largest_weight: int
    widest_layer: int
    """The most input or output features of any linear layer."""
    width: int


class VisionProfile(Record):
    """The sizes that determine a vision tower's memory use, in tensor elements."""

    features: int
    """The elements that the language model gets for each image token."""
    image_tokens: int
    """The tokens of all distinct images."""
    trained: bool
    patches_per_token: float
    largest_patches: int
    """The patches of the largest image."""
    largest_pixels: int
    layer_inputs: int
    """Per patch: the pixels, and the input of every layer."""
    layer: int
    """Per patch: the inputs and outputs of the linear layers in one layer."""


class ModelProfile(Record):
    """The sizes that determine a model's memory use. Counts are in tensor elements, of 2 or 4 bytes each."""

    layers: int
    trained_layers: int
    """The number of layers that the backward pass runs through."""
    width: int
    keys: int
    """Key elements per token in one layer: kv_heads * head_dim."""
    vocabulary: int
    linear_weights: int
    """Frozen weights in linear layers, which are those that quantization shrinks."""
    largest_part: int
    """Weights in the largest layer or in the embeddings, whichever is more. ZeRO-3 gathers this many at once."""
    stored_quantised: bool
    kept: int
    """Activations per token that an unfused layer saves for the backward pass, averaged over layers."""
    spared: int
    """The part of `kept` that fused adapters and MLPs do not save."""
    copied: int
    """Input elements per token, summed over a layer's adapters."""
    fused: bool
    score_heads: int
    """Attention heads that materialize a score for every pair of tokens."""
    second_model: int = 0
    """Weights in a reward model or a teacher that does not share the policy's base model."""
    # Older run records lack the fields below.
    shardable: bool = True
    """False if every rank dequantizes the full base model while loading it, which rules out ZeRO-3."""
    stored_format: str | None = None
    copies_parameters: bool | None = None
    """Whether PEFT adds an adapter to a copy of a weight, which it cannot do under ZeRO-3."""
    queries: int | None = None
    layer_input: int | None = None
    peak: int | None = None
    """Peak activations per token in one layer, over its forward and backward pass."""
    tiled_peak: int | None = None
    """`peak` when the MLP is tiled."""
    weight_copies: int = 0
    """Elements of converted copies of frozen weights that a layer saves, regardless of the token count."""
    weight_peak: int = 0
    repeated: bool = False
    """Whether the model runs its layers more than once per forward pass."""
    flat: bool = False
    """Whether attention runs on the packed prefix tree, and so saves no attention scores."""
    teacher: TeacherProfile | None = None
    vision: VisionProfile | None = None


class Sizes(Record):
    """The model's profile and the dataset's lengths, in tokens."""

    model: ModelProfile
    longest: int
    """The length of the longest sequence."""
    longest_row: int
    """The length of the longest dataset row, which may have several sequences."""
    shared_prefix: int = 0
    generates: bool = False
