"""/v1/models"""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from tokenmill.server.service import Service


class Permission(Struct):
    """Old clients read it. It says the same for every model."""

    id: str
    created: int
    object: Literal["model_permission"] = "model_permission"
    allow_create_engine: bool = False
    allow_sampling: bool = True
    allow_logprobs: bool = True
    allow_search_indices: bool = False
    allow_view: bool = True
    allow_fine_tuning: bool = False
    organization: str = "*"
    group: None = None
    is_blocking: bool = False


class ModelCard(Struct):
    id: str
    created: int
    root: str
    max_model_len: int
    permission: list[Permission]
    parent: str | None = None  # of an adapter
    object: Literal["model"] = "model"
    owned_by: str = "vllm"  # gateways and front ends tell by this which dialect a server speaks
    pooling_tasks: tuple[str, ...] | UnsetType = UNSET  # only of a model that generates no text
    max_images: int | UnsetType = UNSET  # in a prompt, and only of a model that takes them


class ModelList(Struct):
    data: list[ModelCard]
    object: Literal["list"] = "list"


def model_card(service: Service, name: str) -> ModelCard:
    adapter = service.check_model(name)
    engine, permission = service.engine, Permission(f"modelperm-{service.created}", service.created)
    root, parent = engine.config.args.model, None
    if adapter is not None:
        root, parent = adapter.request.lora_path, adapter.request.base_model_name or service.model_names[0]
    tasks = UNSET if engine.config.model.pooler is None else engine.config.model.pooler.tasks
    card = ModelCard(name, service.created, root, engine.max_model_len, [permission], parent, pooling_tasks=tasks)
    if engine.config.vision is not None:
        card.max_images = engine.config.vision.max_images
    return card


def model_list(service: Service) -> ModelList:
    return ModelList([model_card(service, name) for name in (*service.model_names, *service.adapters.by_name)])
