"""Keeps run-batch's output, and finds what a rerun still has to ask."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from foveal.cli.batch.journal import Journal, Row, encode_row
from foveal.cli.client.http import ServedModel
from foveal.cli.jsonl import JsonLines, LinePlace
from foveal.cli.run_batch.requests import BatchRequest, read_request
from foveal.errors import ConfigError, RequestError


@dataclass
class Backlog:
    """What is left to do of an input file. It holds places, as the requests may be large."""

    num_done: int = 0
    to_send: list[LinePlace] = field(default_factory=list)
    refused: list[Row] = field(default_factory=list)  # the rows of lines that cannot be sent


@dataclass(frozen=True)
class _Origin:
    """Which model gave an answer."""

    model: ServedModel
    is_recorded: bool  # as the server listed it. Otherwise the reply itself named it


class Replies:
    """The output file, which holds one answer for a custom_id, and all from one server's models."""

    def __init__(self, path: str) -> None:
        self._journal = Journal(path, "a reply of run-batch", _is_row)
        # Each answer's origin, with the model that its request named.
        self._origins: set[tuple[_Origin, str | None]] = set()
        self._echoed_names: set[str] = set()
        self._error_offsets: set[int] = set()

    def find_backlog(self, lines: JsonLines) -> Backlog:
        """Compares the input with the answers so far, and changes nothing."""
        unmatched: dict[str, tuple[str, _Origin | None]] = {}  # by id
        for offset, row in self._journal.entries():
            if row["error"]:
                self._error_offsets.add(offset)
            else:
                unmatched[row["id"]] = (str(row["custom_id"]), _origin_of(row))
        answered_custom_ids = {custom_id for custom_id, _ in unmatched.values()}

        backlog = Backlog()
        first_lines: dict[str, int] = {}  # by custom_id
        for place, line in lines:
            request = read_request(line, place.number)
            if request.id in unmatched:
                custom_id, origin = unmatched.pop(request.id)
                first_lines[custom_id] = place.number
                if origin:
                    self._origins.add((origin, request.model))
                backlog.num_done += 1
                continue
            _refuse_repeat(request, first_lines, answered_custom_ids)
            if request.fault:
                code = request.fault.code or "invalid_request"
                backlog.refused.append(request.as_row(None, code, str(request.fault)))
            else:
                backlog.to_send.append(place)

        if unmatched:
            custom_id, _ = next(iter(unmatched.values()))
            raise ConfigError(
                f"{self._journal.path} holds an answer for the custom_id {custom_id!r:.80}, whose "
                "request has since changed or gone; give another file, or remove that line."
            )
        return backlog

    def check_models(self, models: Sequence[ServedModel]) -> None:
        """Raises unless these models are the ones that gave the answers so far."""
        for origin, named_model in self._origins:
            current = _choose_model(models, named_model)
            is_unlisted = origin.model.name == named_model != current.name
            if is_unlisted and not origin.is_recorded:
                # llama.cpp may repeat whatever name it is sent. Its next reply will tell.
                self._echoed_names.add(origin.model.name)
                continue
            # Some servers take names that they do not list, for a model that is not their first.
            candidates = models if named_model else models[:1]
            if not any(_is_same(origin.model, model) for model in candidates):
                raise self._another_model(origin.model, current)

    def remove_errors(self) -> None:
        """Removes a torn last line, and the errors, which are tried again."""
        self._journal.remove(self._error_offsets)

    def add_error(self, row: Row) -> None:
        self._journal.add(encode_row(row))

    def add_answer(self, row: Row, request: BatchRequest, models: Sequence[ServedModel]) -> None:
        model = _choose_model(models, request.model)
        if request.model in self._echoed_names:
            replying_name = row["response"]["body"].get("model")
            if replying_name != request.model:
                raise self._another_model(ServedModel(request.model), model)
        asked = {"model": model.name}
        if model.checkpoint:
            asked["checkpoint"] = model.checkpoint
        self._journal.add(encode_row(row | {"asked": asked}))
        self._origins.add((_Origin(model, is_recorded=True), request.model))

    def close(self) -> None:
        self._journal.close()

    def _another_model(self, then: ServedModel, now: ServedModel) -> ConfigError:
        return ConfigError(
            f"{self._journal.path} holds answers made with another model "
            f"({then.checkpoint or then.name!r:.200}, not {now.checkpoint or now.name!r:.200}); "
            "use that again, or give another file."
        )


def _is_row(row: Row) -> bool:
    return isinstance(row.get("id"), str) and row.keys() >= {"custom_id", "response", "error"}


def _refuse_repeat(request: BatchRequest, first_lines: dict[str, int], answered: set[str]) -> None:
    """Gives a request a fault if its custom_id is taken. An answered line keeps its own."""
    custom_id = request.custom_id
    if custom_id is None:
        return
    if custom_id in first_lines:
        owner = f"line {first_lines[custom_id]}'s"
    elif custom_id in answered:
        owner = "a later line's, which has its answer"
    else:
        first_lines[custom_id] = request.number
        return
    request.fault = RequestError(f"is also {owner}. Give each its own.", param="custom_id")


def _origin_of(row: Row) -> _Origin | None:
    match row:
        case {"asked": {"model": str(name), "checkpoint": str(checkpoint)}}:
            return _Origin(ServedModel(name, checkpoint), is_recorded=True)
        case {"asked": {"model": str(name)}}:
            return _Origin(ServedModel(name), is_recorded=True)
        case {"response": {"body": {"model": str(name)}}}:
            return _Origin(ServedModel(name), is_recorded=False)
    return None


def _choose_model(models: Sequence[ServedModel], name: str | None) -> ServedModel:
    """Returns the model that answers a request with this name."""
    return next((model for model in models if model.name == name), models[0])


def _is_same(then: ServedModel, now: ServedModel) -> bool:
    if then.checkpoint and now.checkpoint:
        return then.checkpoint == now.checkpoint
    return os.path.realpath(then.name) == os.path.realpath(now.name)  # a name may be a folder's
