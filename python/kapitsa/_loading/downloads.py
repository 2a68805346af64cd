"""The models in Hugging Face's cache, which other programs share: their sizes and their removal."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo, constants, scan_cache_dir

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.gguf.container import part_names
from kapitsa._loading import hub_names
from kapitsa._loading.conversions import size_of
from kapitsa._loading.hub_names import HubName


@dataclass(frozen=True)
class Download:
    """A repository, or that part of it which its name's revision or quant selects."""

    name: HubName
    cache: HFCacheInfo  # with no other repository, since a copy has the same commits
    repo: CachedRepoInfo
    files: dict[CachedFileInfo, str]  # with their names in the repository

    @property
    def folder(self) -> Path:
        return self.repo.repo_path

    @property
    def size(self) -> int:
        return sum(self._own_blobs.values()) + size_of(self._unfinished if self._is_whole else ())

    @property
    def _unfinished(self) -> list[Path]:
        return list(self.folder.glob("blobs/*.incomplete"))

    @property
    def _is_whole(self) -> bool:
        return self.name == HubName(self.repo.repo_id)

    @property
    def _own_blobs(self) -> dict[Path, int]:
        """Not one that the rest of the repository uses, nor a user's file behind a link."""
        kept = {file.blob_path for file in _files(self.repo) if file not in self.files}
        return {
            file.blob_path: file.size_on_disk
            for file in self.files
            if file.blob_path not in kept and file.blob_path.is_relative_to(self.folder.resolve())
        }

    def gguf_file(self, quant: str) -> str | None:
        found = hub_names.matching_gguf(set(self.files.values()), quant)
        return found[0] if len(found) == 1 else None

    def part(self, name: HubName) -> "Download | None":
        files = _files(self.repo, name.revision)
        if name.quant is not None:
            first = replace(self, files=files).gguf_file(name.quant)
            parts = part_names(first) if first else ()
            files = {file: path for file, path in files.items() if path in parts}
        return replace(self, name=name, files=files) if files or name == self.name else None

    def by_quant(self) -> list["Download"]:
        """Each GGUF model in it, and then whatever else there is. This is for listing."""
        names = set(self.files.values())
        quants = [hub_names.short_name(names, model) for model in hub_names.gguf_models(names)]
        parts = [part for quant in quants if (part := self.part(self.name._replace(quant=quant)))]
        files = {f: path for f, path in self.files.items() if all(f not in p.files for p in parts)}
        rest = replace(self, files=files)
        return [*parts, rest] if rest.size or not parts else parts

    def remove(self) -> None:
        revisions = [
            revision.commit_hash
            for revision in self.repo.revisions
            if revision.files <= self.files.keys()
        ]
        plan = self.cache.delete_revisions(*revisions)
        try:
            if self._is_whole:
                replace(plan, repos=frozenset([self.folder])).execute()
            else:
                for file in self.files:
                    file.file_path.unlink(missing_ok=True)
                blobs = frozenset(filter(os.path.lexists, self._own_blobs))
                repos = frozenset() if self._unfinished else plan.repos  # which may be another's
                replace(plan, blobs=blobs, repos=repos).execute()
        except OSError as error:
            raise KapitsaError(f"cannot remove {self.name} from {self.folder}: {error}") from None
        if any(map(os.path.lexists, self._own_blobs)):  # the library only logs a refusal
            raise KapitsaError(f"cannot remove all of {self.name} from {self.folder}")


def _files(repo: CachedRepoInfo, wanted: str | None = None) -> dict[CachedFileInfo, str]:
    """Of every revision, or of that with this commit, branch or tag."""
    return {
        file: file.file_path.relative_to(revision.snapshot_path).as_posix()
        for revision in repo.revisions
        if wanted in (None, revision.commit_hash, *revision.refs)
        for file in revision.files
    }


def downloads() -> list[Download]:
    if not os.path.isdir(constants.HF_HUB_CACHE):  # noqa: PTH112
        return []
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    return [
        Download(HubName(repo.repo_id), replace(cache, repos=frozenset([repo])), repo, _files(repo))
        for repo in sorted(cache.repos, key=lambda repo: repo.repo_id)
        if repo.repo_type == "model"
    ]
