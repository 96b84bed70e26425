"""One image's region proposals."""

from collections.abc import Callable, Sequence

from rcnn.config.schema import Settings
from rcnn.datasets.types import Sample
from rcnn.engine.context import StepContext
from rcnn.engine.costs import estimate_proposal_count
from rcnn.engine.step import Cost, ExternalInput, PerImageStep


class ProposalsStep(PerImageStep):
    kind = "proposals"
    stage = "proposals"
    setting_keys = ("proposals",)
    external_inputs = (ExternalInput.IMAGES,)

    def prepare(self, context: StepContext) -> Callable[[int], bytes]:
        from rcnn.datasets.images.decoding import read_image
        from rcnn.inference.search_proposer import SearchProposer
        from rcnn.store.hdf5 import encode_hdf5

        proposer = SearchProposer(context.settings.proposals)

        def process_image(index: int) -> bytes:
            image = read_image(context.samples[index].path)
            return encode_hdf5({"boxes": proposer.propose(image, jobs=context.jobs)})

        return process_image

    def estimate_cost(self, settings: Settings, samples: Sequence[Sample]) -> Cost:
        gflop_per_image = 110 if settings.proposals.method == "opencv" else 8
        gflop = len(samples) * gflop_per_image * (settings.proposals.size / 500) ** 2
        return Cost(gflop, 16 * estimate_proposal_count(settings, samples))
