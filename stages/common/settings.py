"""The settings of every stage, with the R-CNN paper's values as defaults where it gives any.

This module holds data only. It imports no heavy library, so that `rcnn status` is fast. It is excluded from
code fingerprints, because they cover the values themselves.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

# The minimum score of a reported detection. Evaluation ignores it.
DEFAULT_SCORE_THRESHOLD = 0.3
# The long side of the backbone's input for feature maps, in pixels, unless the objects are small.
DEFAULT_IMAGE_SIZE = 504


def setting(default: Any, description: str, **bounds: float) -> Any:
    """Return a dataclass field whose metadata holds `description` and the bounds `ge`, `gt`, `le`, `lt`."""
    return field(default=default, metadata={"description": description, **bounds})


@dataclass(frozen=True)
class ProposalSettings:
    """Region proposals."""

    method: str = setting(
        "selective_search",
        "The paper's `selective_search`, OpenCV contrib's fast mode `opencv`, a trained `rpn`, or a plugin.",
    )
    limit: int | None = setting(
        2000, "Maximum number of proposals per image; auto = 300, more for crowded images.", ge=1
    )
    size: int = setting(
        500, "Maximum long side of the search image, in pixels; larger images are downscaled.", ge=16, le=4000
    )
    min_side: int = setting(20, "Minimum side of a proposal, in pixels of the search image.", ge=1)
    scales: tuple[int, ...] = setting(
        (50, 100), "Felzenszwalb's scale parameters k; each is also the minimum segment size.", ge=10
    )
    sigma: float = setting(
        0.8, "Standard deviation of the Gaussian blur before segmentation, in pixels.", gt=0, le=20
    )
    colour_bins: int = setting(25, "Color histogram bins per channel.", ge=1, le=256)
    texture_bins: int = setting(10, "Texture histogram bins per channel and orientation.", ge=1, le=256)
    seed: int = setting(0, "Random seed of the proposal ranking.", ge=0)


@dataclass(frozen=True)
class RpnSettings:
    """The region proposal network of Faster R-CNN."""

    training: Literal["alternating", "joint"] = setting(
        "alternating", "Four-step alternating training, or joint training on the schedule of `finetune`."
    )
    sizes: tuple[float, ...] | None = setting(
        None, "Anchor sizes, in pixels of the backbone's input; auto = 3 sizes fitted to the objects.", ge=1
    )
    ratios: tuple[float, ...] = setting((0.5, 1.0, 2.0), "Anchor aspect ratios, as height / width.", gt=0)
    width: int = setting(256, "Output channels of the 3 x 3 convolution.", ge=1, le=4096)
    batch: int = setting(256, "Anchors sampled per image and step, up to half of them positive.", ge=2)
    positive_iou: float = setting(0.7, "Minimum IoU with an object for a positive anchor.", gt=0, le=1)
    negative_iou: float = setting(0.3, "An anchor below this IoU with all objects is a negative.", gt=0, le=1)
    steps: int | None = setting(
        None, "Training steps of one image each; auto = proportional to the number of images.", ge=1
    )
    optimiser: Literal["sgd", "adamw"] = setting("adamw", "Optimizer, as in `finetune`.")
    rate: float = setting(0.0001, "Learning rate.", gt=0)
    decay_every: int | None = setting(None, "Learning rate decay interval, as in `finetune`.", ge=1)
    new_layer_rate: float = setting(10.0, "Learning rate multiplier of the RPN's layers.", gt=0)
    nms: float = setting(0.7, "IoU threshold of NMS on proposals.", ge=0, le=1)
    candidates: int = setting(6000, "Number of top-scoring anchors that enter NMS.", ge=1)
    training_candidates: int = setting(
        12000, "`rpn.candidates` while Faster R-CNN's heads are trained.", ge=1
    )
    training_limit: int = setting(2000, "`proposals.limit` while Faster R-CNN's heads are trained.", ge=1)
    seed: int = setting(0, "Random seed of the initialization and of batch sampling.", ge=0)


@dataclass(frozen=True)
class WarpSettings:
    """Warping of regions to fixed-size crops."""

    size: int = setting(
        227, "Side of a warped crop, in pixels. The pretrained fc6 requires 223 to 254.", ge=63, le=515
    )
    context: int = setting(16, "Context padding around the box, in pixels of the warped crop.", ge=0)


@dataclass(frozen=True)
class BackboneSettings:
    """The network that computes features."""

    name: str = setting(
        "alexnet", "`alexnet`, `vgg16`, a timm model such as `timm/resnet18.a1_in1k`, or a plugin."
    )
    weights: str = setting(
        "pretrained", "`pretrained` (downloaded once), `random`, or a .safetensors or .pth file."
    )
    seed: int = setting(0, "Random seed of `random` weights.", ge=0)
    engine: Literal["fast", "plain"] = setting(
        "fast", "Custom kernels on a CPU and float16 on a GPU, or plain PyTorch in float32."
    )

    @property
    def from_file(self) -> bool:
        """Whether `weights` is a file path."""
        return self.weights not in ("pretrained", "random")


@dataclass(frozen=True)
class FinetuneSettings:
    """Training of the network by gradient descent."""

    steps: int | None = setting(
        None, "Training steps; 0 = no fine-tuning; auto = proportional to the number of images.", ge=0
    )
    frozen: int = setting(2, "Number of frozen backbone blocks, out of five.", ge=0, le=5)
    keep: bool = setting(False, "Reuse the last fine-tuned network even if labels or images changed.")
    optimiser: Literal["sgd", "adamw"] = setting(
        "sgd", "Optimizer: the papers' SGD, or AdamW with a short warm-up."
    )
    rate: float = setting(0.001, "Learning rate.", gt=0)
    decay_every: int | None = setting(
        None,
        "Steps between tenfold learning rate drops; auto = 3/4 of all (SGD), or smooth decay (AdamW).",
        ge=1,
    )
    new_layer_rate: float = setting(10.0, "Learning rate multiplier of newly initialized layers.", gt=0)
    momentum: float = setting(0.9, "Optimizer momentum.", ge=0, lt=1)
    weight_decay: float = setting(0.0005, "Weight decay, which is not applied to biases.", ge=0)
    dropout: float = setting(0.5, "Dropout probability after fc6 and fc7.", ge=0, lt=1)
    positives: int = setting(32, "Positive regions per batch.", ge=1)
    background: int = setting(96, "Background regions per batch.", ge=1)
    positive_iou: float = setting(0.5, "Minimum IoU with an object for a positive region.", gt=0, le=1)
    seed: int = setting(0, "Random seed of the initialization, batch sampling and dropout.", ge=0)


@dataclass(frozen=True)
class FeatureSettings:
    """Extraction and storage of features."""

    storage: Literal["uint8", "float32"] = setting(
        "uint8", "Storage type: 8-bit quantization with one scale per feature vector, or exact values."
    )
    size: int | None = setting(
        None,
        "Long side of the backbone's input for feature maps; auto = 504, more for small objects.",
        ge=32,
        le=2000,
    )
    short_side: int | None = setting(
        None, "Maximum short side of that input; auto = 8/9 of `features.size`.", ge=32
    )


@dataclass(frozen=True)
class PoolSettings:
    """RoI pooling from feature maps."""

    grid: int = setting(4, "RoI pooling bins per side.", ge=1, le=14)
    context: float = setting(
        0.15, "Width of the ring of context bins, as a fraction of the region's side.", ge=0, le=2
    )
    channels: int = setting(
        128, "Number of channels that the feature map is reduced to before pooling.", ge=1
    )


@dataclass(frozen=True)
class HeadSettings:
    """The heads of Fast R-CNN."""

    pooling: Literal["mean", "max"] = setting(
        "mean", "RoI pooling: exact average pooling, or the paper's quantized max pooling."
    )
    width: int = setting(512, "Output features of a newly initialized fc6 and fc7.", ge=1, le=8192)
    pretrained: bool = setting(False, "Initialize fc6 and fc7 from the backbone's pretrained layers.")
    photos: int = setting(2, "Images per batch.", ge=1)
    background_iou: float = setting(0.0, "Minimum IoU with an object for a background region.", ge=0, lt=1)


@dataclass(frozen=True)
class SvmSettings:
    """The per-class SVMs and hard-negative mining."""

    layer: Literal["pool5", "fc6", "fc7"] = setting("fc7", "Layer whose activations are the SVMs' features.")
    classifier: str = setting(
        "svm", "Region classifier: one `svm` per class, the fine-tuned `softmax`, or a plugin."
    )
    solver: Literal["dual", "liblinear"] = setting(
        "dual", "Warm-started dual coordinate descent, or scikit-learn's slower `LinearSVC`."
    )
    background: bool = setting(
        True, "Also train a background SVM, which discards regions before regression and NMS."
    )
    mirror: bool = setting(False, "Also use horizontally flipped ground-truth boxes as positives.")
    positive_iou: float = setting(
        1.0, "Minimum IoU with an object for a proposal to be a positive; 1 = ground truth only.", gt=0, le=1
    )
    c: float = setting(0.001, "Regularization parameter C, the weight of the hinge loss.", gt=0)
    positive_weight: float = setting(2.0, "Loss weight of positives relative to negatives.", gt=0)
    bias_feature: float = setting(10.0, "Value of the constant feature whose weight is the bias.", gt=0)
    feature_norm: float = setting(20.0, "Mean L2 norm that features are scaled to.", gt=0)
    negative_iou: float = setting(
        0.3, "A region below this IoU with all objects of a class is a negative of that class.", gt=0, le=1
    )
    negatives: Literal["mined", "random"] = setting(
        "mined", "Hard-negative mining, or a random sample that fills the negative cache."
    )
    hard_above: float = setting(-1.0001, "Score above which a negative is hard and enters the cache.")
    evict_below: float = setting(-1.2, "Score below which a negative is evicted from the cache.")
    refit_after: int = setting(2000, "Number of new hard negatives between refits.", ge=1)


@dataclass(frozen=True)
class RegressSettings:
    """Bounding-box regression."""

    method: str = setting("ridge", "Box regressor: `ridge`, or a plugin.")
    ridge: float = setting(1000.0, "L2 regularization strength, lambda.", gt=0)
    min_iou: float = setting(0.6, "Regions above this IoU with an object are training examples.", ge=0, lt=1)
    feature_norm: float = setting(20.0, "Mean L2 norm that features are scaled to.", gt=0)


@dataclass(frozen=True)
class DetectSettings:
    """Postprocessing of scored regions."""

    nms_method: str = setting("greedy", "Per-class NMS: `greedy`, Gaussian `soft`, or a plugin.")
    nms: float = setting(0.3, "IoU threshold of greedy NMS.", ge=0, le=1)
    soft_sigma: float = setting(0.5, "Soft-NMS multiplies a score by exp(-IoU^2 / sigma).", gt=0)
    vote: float = setting(1.0, "IoU threshold of box voting; 1 = no voting.", gt=0, le=1)
    limit: int | None = setting(
        None, "Maximum number of detections per class and image; auto = all that pass the threshold.", ge=1
    )
