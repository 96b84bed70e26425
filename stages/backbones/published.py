"""The files of pretrained weights, which are downloaded once and then read from the cache offline."""

import difflib
import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from rcnn.stages.backbones.spec import ALEXNET, DINOV2, PLUGIN_ADVICE, VGG16, VGG16_REPOSITORY
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.process_state import apply_download_timeout

_HUB_FILE = "model.safetensors"
# Model files hold the SHA-256 of these weights, so a later upload must not replace them.
_PINNED_REVISIONS = {DINOV2: "4610ca143709d58a633b6397a74412c2c3842454"}


def fetch_published_weights(name: str) -> Path:
    """Return the path of the pretrained weights of the backbone `name`, and download them if necessary."""
    if name == ALEXNET:
        return _fetch_from_torchvision()
    if name == VGG16:
        name = VGG16_REPOSITORY
    if "." not in name and (tag := get_timm_config(name).tag):
        name += f".{tag}"
    return _fetch_from_hub(name)


def get_timm_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` of `name`. Raises `RcnnError` with the closest match if there is none."""
    import timm

    model_name = name.removeprefix("timm/")
    with suppress(RuntimeError):
        if timm.is_model(model_name) and (config := timm.get_pretrained_cfg(model_name)):
            return config
    names = [ALEXNET, VGG16, *timm.list_pretrained()]
    [closest] = difflib.get_close_matches(model_name, names, n=1, cutoff=0)
    raise RcnnError(
        f"backbone.name: timm has no model {model_name!r}. Did you mean {closest}? {PLUGIN_ADVICE}"
    )


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fetch_from_hub(repository: str) -> Path:
    import huggingface_hub

    revision = _PINNED_REVISIONS.get(repository, "main")
    cached_path = huggingface_hub.try_to_load_from_cache(repository, _HUB_FILE, revision=revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    config = get_timm_config(repository)  # Distinguishes a misspelled name from a failed download.
    if config.hf_hub_id != repository or config.hf_hub_filename:
        return _convert_with_timm(repository, config)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _HUB_FILE, revision=revision))
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return _convert_with_timm(repository, config)
    except Exception as error:  # The hub's client and its transports have no common exception class.
        url = f"https://huggingface.co/{repository}/resolve/{revision}/{_HUB_FILE}"
        raise _create_download_error(repository, url, error) from error


def _convert_with_timm(name: str, config: Any) -> Path:
    """Return a cached safetensors file of weights that are published under another name or in another format.

    timm knows where those are, and how their keys map to its own.
    """
    import timm
    import torch.hub
    from safetensors.torch import save_file

    if not config.has_weights:
        raise RcnnError(
            f"timm has no pretrained weights for {name}. Set backbone.weights to a file or `random`."
        )
    model_name = name.removeprefix("timm/")
    path = Path(torch.hub.get_dir(), "checkpoints", f"timm-{model_name}.safetensors")
    if path.exists():
        return path
    try:
        with apply_download_timeout(), torch.random.fork_rng(devices=[]):
            model = timm.create_model(model_name, pretrained=True, num_classes=0)
    except Exception as error:
        url = f"https://huggingface.co/{config.hf_hub_id}" if config.hf_hub_id else config.url
        raise _create_download_error(name, url, error) from error
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        # Copies, because safetensors refuses tensors that share memory.
        tensors = {key: tensor.contiguous().clone() for key, tensor in model.state_dict().items()}
        save_file(tensors, temporary_path)
        temporary_path.replace(path)
    return path


def _create_download_error(name: str, url: str, cause: Exception) -> RcnnError:
    return RcnnError(
        f"Could not download {name} ({type(cause).__name__}). Try again, or fetch {url} elsewhere and give "
        "--set backbone.weights=FILE."
    )


def _fetch_from_torchvision() -> Path:
    """Return AlexNet's file in the cache of `torch.hub`. Its name contains a prefix of its SHA-256."""
    from http.client import HTTPException

    import torch.hub
    from torchvision.models import AlexNet_Weights

    url = AlexNet_Weights.IMAGENET1K_V1.url
    path = Path(torch.hub.get_dir(), "checkpoints", Path(url).name)
    checksum = path.stem.split("-")[-1]
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with apply_download_timeout():
                torch.hub.download_url_to_file(url, str(path), checksum)
        digest = compute_sha256(path)
    except (OSError, HTTPException, RuntimeError) as error:
        raise RcnnError(
            f"Could not download the ImageNet weights ({error}). Try again, or fetch {url} elsewhere and "
            f"save it as {path}, or set backbone.weights to a .safetensors or .pth file."
        ) from error
    if not digest.startswith(checksum):
        raise RcnnError(f"{path} is damaged: its checksum is wrong. Delete it to have it downloaded again.")
    return path
