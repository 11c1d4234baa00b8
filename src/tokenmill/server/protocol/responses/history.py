"""Every item that a request stands for: those of the previous response, those it refers to and its own."""

import json

from tokenmill import checks
from tokenmill.errors import ValidationError
from tokenmill.server import limits
from tokenmill.server.protocol.responses.items import Item
from tokenmill.server.protocol.responses.request import ResponsesRequest
from tokenmill.server.protocol.responses.store import ResponseStore, size_of


def history_of(body: ResponsesRequest, store: ResponseStore, *, takes_images: bool) -> list[bytes]:
    max_bytes = limits.MAX_CONVERSATION_BYTES_WITH_IMAGES if takes_images else limits.MAX_CONVERSATION_BYTES
    history = store.history(body.previous_response_id) if body.previous_response_id else []
    num_bytes = sum(map(size_of, history))
    for item in [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input or ():
        history.append(_resolved(item, store))
        num_bytes += size_of(history[-1])
        if num_bytes > max_bytes:
            raise ValidationError(
                f"The conversation is over the limit of {max_bytes >> 20} MiB. Shorten it.",
                parameter="input",
            )
    return history


def _resolved(item: Item, store: ResponseStore) -> bytes:
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    if kind != "item_reference":
        return json.dumps(item, ensure_ascii=False).encode(errors="surrogatepass")  # which json.loads undoes
    if not isinstance(item_id := item.get("id"), str):
        raise checks.refusal("input", "items in which each item_reference has an id", item_id)
    return store.output(item_id)
