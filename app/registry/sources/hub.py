"""hf://org/repo[@revision][/subfolder] as a source. HF_TOKEN and HF_ENDPOINT apply."""

import asyncio
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import unquote

from huggingface_hub import HfApi, errors
from huggingface_hub.utils import httpx  # the client that the hub uses, whose errors are not those of ours

from loramux.app.common.errors import Problem
from loramux.app.registry.sources.limits import NoAdapter, choose_files, not_found, within_limits
from loramux.app.registry.store.staging import StagedUpload

_SOURCE = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/pr/[0-9]+|[^/]+))?((?:/[^/\\]+)*)/?", re.ASCII)
TIMEOUT = 30
_DOWNLOADERS = ThreadPoolExecutor(8, "hub")  # the loop's own few threads must stay free for short work


async def fetch_from_hub(source: str, staged: StagedUpload, max_bytes: int) -> None:
    match = _SOURCE.fullmatch(source)
    if not match or {".", ".."} & set(unquote(source).replace("@", "/").split("/")):
        raise NoAdapter("invalid_source", f"{source!r} is not of the form hf://org/repo[@revision][/subfolder].")
    repo, revision = match[1], match[2] and unquote(match[2])
    inside = match[3][1:] + "/" if match[3] else ""
    api, run = HfApi(), partial(asyncio.get_running_loop().run_in_executor, _DOWNLOADERS)
    try:
        info = await run(partial(api.model_info, repo, revision=revision, files_metadata=True, timeout=TIMEOUT))
        below = {s.rfilename[len(inside) :]: s.size or 0 for s in info.siblings or () if s.rfilename.startswith(inside)}
        if not below:
            raise not_found(source)
        names = [name for name in choose_files({*below, *(path.partition("/")[0] for path in below)}) if name in below]
        names = within_limits({name: below[name] for name in names}, max_bytes)
        scratch = staged.path / ".hub"  # not the hub's cache, which nothing would ever empty
        for name in names:  # by commit, so that a push meanwhile cannot mix two versions
            await staged.make_room(below[name])
            await run(partial(api.hf_hub_download, repo, inside + name, revision=info.sha, local_dir=scratch))
            await staged.copy_path(name, scratch / inside / name)
        await asyncio.to_thread(shutil.rmtree, scratch)
    except errors.GatedRepoError as error:
        detail = f"{source!r} is gated. Accept its terms on the hub, and give the server that account's HF_TOKEN."
        raise Problem("source_unreadable", detail) from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        detail = f"The hub has no {source!r}. Check the name and the revision; if it is private, set HF_TOKEN."
        raise NoAdapter("source_not_found", detail) from error
    except (httpx.HTTPError, OSError, ValueError) as error:
        refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (400, 401, 403, 404)
        detail = f"Cannot fetch {source!r}: {' '.join(str(error).split())[:500]}. Check the network and HF_TOKEN."
        raise Problem("source_unreadable" if refused else "source_unreachable", detail) from error
