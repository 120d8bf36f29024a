"""A data set on the Hugging Face hub, as a local folder whose files are downloaded on demand."""

from __future__ import annotations

import json
import os
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath
from typing import Any

from compression_core.data.containers import scratch_folder, temporary_file
from compression_core.data.dataset_path import DatasetPath
from compression_core.downloads import downloading
from compression_core.errors import InputError

HUB_SECONDS = 5.0
LOCAL_REMEDY = "or give local files with --train_file and --dev_file"


class HubFolder:
    """A folder of empty files with the hub's names, so that splits are found as in any other."""

    def __init__(self, listing: dict[str, Any], subset: str | None) -> None:
        self.path, self._name, self._revision = scratch_folder(), listing["id"], listing["revision"]
        for file in map(PurePosixPath, listing["files"]):
            if file.is_absolute() or ".." in file.parts:
                continue
            (self.path / file).parent.mkdir(parents=True, exist_ok=True)
            (self.path / file).touch()
            is_card = file.name in ("README.md", "dataset_infos.json") and str(file.parent) in (".", subset)
            if is_card or file.name in ("dataset_dict.json", "state.json"):  # these say which files are needed
                self.fetch(self.path / file)

    @downloading()
    def fetch(self, path: Path) -> DatasetPath:
        """Fill one of the empty files, and return it under its name on the hub."""
        from huggingface_hub import hf_hub_download

        name = path.relative_to(self.path).as_posix()
        source = {"repo_type": "dataset", "revision": self._revision, "endpoint": os.environ.get("HF_ENDPOINT")}
        cached = hf_hub_download(self._name, name, local_files_only=_is_offline(), **source)
        path.unlink()
        path.symlink_to(Path(cached).resolve())
        file = temporary_file(path.name, f"{self._name}/{name}", path)
        file.beside = partial(self._beside, path)
        return file

    def _beside(self, path: Path, name: str) -> Path:
        found = [other for other in (path.with_name(name), self.path / name) if other.is_file()]
        return self.fetch(found[0]) if found else path.with_name(name)


@downloading()
def hub_listing(name: str) -> dict[str, Any] | None:
    """Return a data set's full name, revision and files. Offline, they are what the hub said last, if anything."""
    from huggingface_hub import constants

    kept = Path(constants.HF_ASSETS_CACHE) / "slimline" / f"{name.replace('/', '--')}.json"
    if _is_offline():
        return json.loads(kept.read_bytes()) if kept.is_file() else None
    listing = _ask_hub(name)
    if f"{listing['id'].split('/')[-1]}.py" in listing["files"]:
        # `datasets` no longer runs loading scripts, but the hub keeps their output on a branch.
        listing = _ask_hub(listing["id"], "refs/convert/parquet")
    kept.parent.mkdir(parents=True, exist_ok=True)
    kept.write_text(json.dumps(listing))
    return listing


def _ask_hub(name: str, revision: str | None = None) -> dict[str, Any]:
    from huggingface_hub import HfApi

    ask = partial(HfApi(os.environ.get("HF_ENDPOINT")).dataset_info, name, revision=revision, timeout=HUB_SECONDS)
    try:
        with ThreadPool(1) as pool:  # a thread bounds the wait, as no timeout covers name lookup
            info = pool.apply_async(ask).get(HUB_SECONDS)
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status is None:
            cause = "the hub cannot be reached. Check the connection, set HF_HUB_OFFLINE=1 to use a cached copy"
        elif status == 429 or status >= 500:
            cause = f"the hub is busy or down (HTTP {status}). Try again later"
        else:
            cause = f"the hub refused it (HTTP {status}). Check the name, set HF_TOKEN if it is private"
        raise InputError(f"--dataset {name} is not a local folder, and {cause}, {LOCAL_REMEDY}") from None
    return {"id": info.id, "revision": info.sha, "files": [file.rfilename for file in info.siblings or ()]}


def _is_offline() -> bool:
    settings = (os.environ.get(f"HF_{part}_OFFLINE", "") for part in ("HUB", "DATASETS"))
    return any(setting.lower() in ("1", "true", "yes", "on") for setting in settings)
