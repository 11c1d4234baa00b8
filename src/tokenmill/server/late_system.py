"""System messages in mid-conversation, for templates that refuse them, drop them or move them to the top."""

from dataclasses import replace

from tokenmill.errors import ValidationError
from tokenmill.server.service import Service
from tokenmill.server.turn import Turn, render_turn
from tokenmill.text.messages import Message, joined_content, with_parts_content

# The probe never varies, so every turn of a conversation is treated alike and keeps its prefix.
_PROBE_ROLES = ("system", "user", "system", "assistant", "user", "system")
_PROBE = [{"role": role, "content": f"TOKENMILL_PROBE_{index}"} for index, role in enumerate(_PROBE_ROLES)]


def fit_late_system(service: Service, turn: Turn) -> Turn:
    if all(message["role"] != "system" for message in turn.messages[1:]) or _keeps_in_place(service, turn):
        return turn
    return replace(turn, messages=_merged(turn.messages))


def _keeps_in_place(service: Service, turn: Turn) -> bool:
    probe = replace(turn, messages=_PROBE, add_generation_prompt=True, continue_final_message=False)
    try:
        prompt = render_turn(service, probe).text
    except ValidationError:
        return False
    places = [prompt.find(message["content"]) for message in _PROBE]
    return places[0] >= 0 and places == sorted(places)


def _merged(messages: list[Message]) -> list[Message]:
    """Each joins a neighbour. In the first system message it would change the prefix of the whole conversation."""
    merged = messages[:1]
    for message in messages[1:]:
        role, before = message["role"], merged[-1]
        if (role, before["role"]) in (("system", "user"), ("system", "tool"), ("user", "user")):
            parts = [*with_parts_content(before)["content"], *with_parts_content(message)["content"]]
            merged[-1] = before | {"content": joined_content(parts, "\n\n")}
        else:
            merged.append(message | {"role": "user"} if role == "system" else message)
    return merged
