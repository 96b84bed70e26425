"""The settings that choose an implementation, and their built-in choices.

`rcnn.register_proposals` and its siblings add plugins to these registries. A built-in is called as a plugin
is, but is registered by reference, so that `rcnn status` imports none.
"""

from typing import Any

from rcnn.stages.common.component import ComponentRegistry
from rcnn.stages.common.registry import Registry

# (path) -> one dict per image. The built-in readers are in `rcnn.datasets.formats`.
DATASET_FORMATS = ComponentRegistry("dataset format", "data.format", inputs=("path",))
for _name in ("auto", "voc", "coco", "yolo", "csv"):
    DATASET_FORMATS.register(_name, None)

# (image, *, settings, jobs) -> (n, 4) boxes in descending rank.
PROPOSAL_METHODS = ComponentRegistry("proposals", "proposals.method", inputs=("image",))
PROPOSAL_METHODS.register("selective_search", "rcnn.stages.proposals:selective_search")
PROPOSAL_METHODS.register("opencv", "rcnn.stages.ops.opencv_proposals:generate_opencv_proposals")
PROPOSAL_METHODS.register("rpn", None)

# () -> an nn.Module from images to a feature map. The other names are those of `backbones.spec`.
BACKBONES = ComponentRegistry("backbone", "backbone.name")
BACKBONES.register("alexnet", None)
BACKBONES.register("vgg16", None)

# () -> a scikit-learn classifier.
CLASSIFIERS = ComponentRegistry("classifier", "svm.classifier")
CLASSIFIERS.register("svm", None)
CLASSIFIERS.register("softmax", None)

# () -> a scikit-learn regressor.
REGRESSORS = ComponentRegistry("regressor", "regress.method")
REGRESSORS.register("ridge", None)

# (boxes, scores, *, settings, max_count) -> the kept indices, and their new scores.
NMS_METHODS = ComponentRegistry("NMS", "detect.nms_method", inputs=("boxes", "scores"))
NMS_METHODS.register("greedy", "rcnn.stages.ops.nms:apply_greedy_nms")
NMS_METHODS.register("soft", "rcnn.stages.ops.soft_nms:apply_soft_nms")

REGISTRIES = {
    registry.setting_key: registry
    for registry in (DATASET_FORMATS, PROPOSAL_METHODS, BACKBONES, CLASSIFIERS, REGRESSORS, NMS_METHODS)
}

# By svm.solver: (SvmProblem, *, initial_alphas, tolerance) -> SvmSolution.
SVM_SOLVERS = Registry[Any]()
SVM_SOLVERS.register("dual", "rcnn.stages.kernels.svm_solver:solve_dual")
SVM_SOLVERS.register("liblinear", "rcnn.stages.training.liblinear_solver:solve_liblinear")
