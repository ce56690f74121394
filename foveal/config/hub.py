"""Downloads files from the Hugging Face hub, waits out its rate limit, and explains its errors."""

import glob
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from foveal.errors import ConfigError, brief

logger = logging.getLogger(__name__)

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
_BACK_OFF_SECONDS = (1, 2, 4, 8, 16)  # after each 429 that does not say how long to wait
_MAX_WAIT_SECONDS = 300  # the hub counts requests in windows of five minutes


def find_folder(name: str, revision: str | None = None) -> Path:
    """Returns a local folder, or a hub repository's with its configs, tokenizer and template.

    A model's folder in a hub cache, such as `models--a--b`, leads to its snapshot.
    """
    folder = Path(name).expanduser()
    if (folder / "snapshots").is_dir() and not (folder / "config.json").exists():
        return _find_snapshot(folder.absolute(), revision)
    if folder.is_dir():
        if revision:
            raise ConfigError(f"--revision is for a model on the hub, and {name} is a folder.")
        return folder.absolute()
    if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ConfigError(f"{name} is not a folder; give a folder or a hub name.")
    options = {"revision": revision, "allow_patterns": list(SMALL_FILES), "ignore_patterns": "*/*"}
    with _explained(name):
        return _with_retries(name, lambda: _download(name, show_bars=False, **options))


def _find_snapshot(folder: Path, revision: str | None) -> Path:
    """Returns the snapshot of the revision, or else of `main`, or else the only one."""
    snapshots = {path.name: path for path in (folder / "snapshots").iterdir() if path.is_dir()}
    ref = folder / "refs" / (revision or "main")
    commit = ref.read_text("utf-8", "replace").strip() if ref.is_file() else revision
    if commit in snapshots:
        return snapshots[commit]
    if len(snapshots) == 1 and not revision:
        return next(iter(snapshots.values()))
    remedy = f"use --revision with one of {', '.join(sorted(snapshots))}"
    raise ConfigError(
        f"The hub cache's folder {folder} has no snapshot of {revision or 'main'}; "
        f"{remedy if snapshots else 'download the model again'}."
    )


def has_file(name: str, folder: Path, file: str) -> bool:
    """Says whether a model that `find_folder` found has a file, which may not be downloaded yet."""
    from huggingface_hub import errors, get_cached_repo_tree

    if (folder / file).is_file():
        return True
    if Path(name).expanduser().is_dir():
        return False
    try:
        return any(entry.path == file for entry in get_cached_repo_tree(name, revision=folder.name))
    except errors.CachedRepoTreeNotFoundError:  # an offline cache that an older library filled
        return False


def fetch_files(name: str, folder: Path, files: Sequence[str]) -> None:
    """Completes a folder that `find_folder` downloaded. The hub shows its bars on a terminal."""

    def missing() -> list[str]:
        return [file for file in files if not (folder / file).is_file()]

    def download() -> Path:
        patterns = [glob.escape(file) for file in missing()]
        _download(name, sys.stderr.isatty(), revision=folder.name, allow_patterns=patterns)
        if missing():  # a hub that cannot be reached gives the cached folder as it is
            raise FileNotFoundError("the hub did not supply the files, which may not exist")
        return folder

    if not Path(name).expanduser().is_dir() and missing():
        with _explained(name, missing):
            _with_retries(name, download)


def _download(name: str, show_bars: bool, **options: Any) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with _default_timeout(), nullcontext() if show_bars else disable_progress_bars():
        return Path(snapshot_download(name, **options))


@contextmanager
def _default_timeout() -> Iterator[None]:
    """Gives the hub's listings its downloads' timeout, or a silent hub would hang the start.

    huggingface_hub has no setting for this, and its listings turn off the session's own timeout.
    """
    from huggingface_hub import constants, get_session

    def add_timeout(request: Any) -> None:
        request.extensions["timeout"] = {
            stage: seconds or constants.HF_HUB_DOWNLOAD_TIMEOUT
            for stage, seconds in request.extensions["timeout"].items()
        }

    hooks = get_session().event_hooks["request"]
    hooks.append(add_timeout)
    try:
        yield
    finally:
        hooks.remove(add_timeout)


def _with_retries(name: str, download: Callable[[], Path]) -> Path:
    """Tries a download again if a 429 stopped it.

    huggingface_hub does that for a file, but not for the look-up of the revision that comes first.
    """
    back_offs = iter(_BACK_OFF_SECONDS)
    while True:
        try:
            return download()
        except Exception as error:
            headers = _find_rate_limit(error)
            if headers is None:
                raise
            asked = _asked_wait(headers)
            back_off = next(back_offs, None)
            if back_off is None or asked > _MAX_WAIT_SECONDS:
                raise ConfigError(
                    f"The hub is limiting requests (429), so {name} could not be downloaded; set "
                    "HF_TOKEN for a higher limit, or try again later."
                ) from error
        wait = asked or back_off
        logger.warning("The hub is limiting requests (429); trying %s again in %d s.", name, wait)
        time.sleep(wait)


def _find_rate_limit(error: BaseException | None) -> Mapping[str, str] | None:
    """Returns the headers of the 429 that caused an error, if one did."""
    from huggingface_hub.errors import HfHubHTTPError

    while error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code == 429:
            return error.response.headers
        error = error.__cause__
    return None


def _asked_wait(headers: Mapping[str, str]) -> int:
    """Returns the seconds that a 429 asks for, or 0 if it does not say."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    limit = parse_ratelimit_headers(headers)
    if limit and not limit.remaining:
        return int(limit.reset_in_seconds) + 1  # the header rounds down
    retry_after = headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else 0


@contextmanager
def _explained(name: str, missing: Callable[[], list[str]] = list) -> Iterator[None]:
    """Turns the hub's errors into ConfigErrors, which name the files that are still `missing`."""
    from huggingface_hub import constants, errors

    try:
        yield
    except ConfigError:
        raise
    except errors.GatedRepoError as error:
        raise ConfigError(
            f"The model {name} is gated; accept its terms at https://huggingface.co/{name} and "
            "set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ConfigError(
            f"The model {name} is neither a folder nor on the Hugging Face hub; check the name, "
            "or set HF_TOKEN if it is private."
        ) from error
    except Exception as error:  # the hub's HTTP library and its errors differ between releases
        files = missing()
        if not files and isinstance(error, errors.IncompleteSnapshotError):
            files = _missing_small_files(name, Path(error.snapshot_path))
        named = ", ".join(files[:3])
        if len(files) > 3:
            named += f" and {len(files) - 3} more"
        if constants.HF_HUB_OFFLINE:
            fault = f"lacks {named} in the cache" if files else "is not in the cache"
            raise ConfigError(
                f"The model {name} {fault}; unset HF_HUB_OFFLINE to download it, or give a local "
                "folder."
            ) from error
        subject = f"{named} of {name}" if files else f"The model {name}"
        raise ConfigError(
            f"{subject} could not be downloaded ({brief(error)}); check the name, the network and "
            "HF_TOKEN, or give a local folder of safetensors weights."
        ) from error


def _missing_small_files(name: str, folder: Path) -> list[str]:
    from huggingface_hub import get_cached_repo_tree

    listed = (Path(file.path) for file in get_cached_repo_tree(name, revision=folder.name))
    small = (path for path in listed if len(path.parts) == 1 and any(map(path.match, SMALL_FILES)))
    return [path.name for path in small if not (folder / path).is_file()]
