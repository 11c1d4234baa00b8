"""For the probe's child: the cards as torch finds them."""

import warnings

import torch

from tokenmill.checks import one_line
from tokenmill.doctor.device import TorchsView
from tokenmill.logs import amount


def look() -> TorchsView:
    with warnings.catch_warnings(record=True) as caught:  # only they say why CUDA did not start
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    found = [torch.cuda.get_device_properties(index) for index in range(count)]
    cards = [f"{card.name} (sm_{card.major}{card.minor}, {amount(card.total_memory)})" for card in found]
    return TorchsView(torch.version.cuda, cards, one_line(" ".join(str(each.message) for each in caught)))
