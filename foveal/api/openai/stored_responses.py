"""Retrieves and deletes a stored response."""

import json
from collections.abc import Mapping

from typing_extensions import TypedDict

from foveal.api.store import OwnedStore
from foveal.errors import RequestError, quoted
from foveal.utils import validation

PATH = "/v1/responses/resp_{suffix}"  # so that it does not hide /v1/responses/compact


class DeletedResponse(TypedDict):
    id: str
    object: str
    deleted: bool


async def retrieve(store: OwnedStore, response_id: str, query: Mapping[str, str]) -> str:
    """Returns the response's JSON, which has no logprobs."""
    if query.get("stream", "false") != "false" or "starting_after" in query:
        raise validation.not_supported("stream", "Retrieve the response whole")
    if any("logprobs" in value for value in query.values()):
        raise validation.not_supported("include", "Keep the logprobs of the first reply")
    response = await store.find_response(response_id)
    if response is None:
        raise RequestError(
            f"The response {quoted(response_id)} is not stored here for this key, or no longer.",
            code="not_found",
        )
    return response


async def delete(store: OwnedStore, response_id: str) -> DeletedResponse:
    response = json.loads(await retrieve(store, response_id, {}))
    await store.delete(response_id, [item["id"] for item in response["output"]])
    return DeletedResponse(id=response_id, object="response", deleted=True)
