"""One image's region proposals, from its feature map and a trained RPN."""

from collections.abc import Callable, Sequence

from rcnn.config.schema import Settings
from rcnn.datasets.types import Sample
from rcnn.engine.context import StepContext
from rcnn.engine.costs import estimate_proposal_count
from rcnn.engine.step import Cost, ExternalInput, PerImageStep


class RpnProposalsStep(PerImageStep):
    """Depends on `rpn` and `map`."""

    kind = "rpn_proposals"
    stage = "proposals"
    setting_keys = ("proposals.limit", "rpn.nms", "rpn.candidates", "features.size", "features.short_side")
    external_inputs = (ExternalInput.IMAGE_SIZES,)

    def prepare(self, context: StepContext) -> Callable[[int], bytes]:
        from rcnn.inference.rpn_proposer import RpnProposer
        from rcnn.store.hdf5 import encode_hdf5, read_arrays
        from rcnn.store.map_file import read_map

        proposer = RpnProposer(read_arrays(context.inputs["rpn"][0], "rpn"), context.settings, context.device)

        def process_image(index: int) -> bytes:
            sample = context.samples[index]
            feature_map = read_map(context.inputs["map"][index])
            boxes, objectness = proposer.propose(feature_map, sample.width, sample.height, jobs=context.jobs)
            return encode_hdf5({"boxes": boxes, "objectness": objectness})

        return process_image

    def estimate_cost(self, settings: Settings, samples: Sequence[Sample]) -> Cost:
        return Cost(0.0005 * estimate_proposal_count(settings, samples))
