import socket
import threading
import time

import pytest

from tokenmill.config.parallel import Seat
from tokenmill.core.ranks.crew import Crew
from tokenmill.core.ranks.placement import LOOPBACK, Placement, Rank
from tokenmill.errors import EngineDeadError


def test_a_death_is_told_only_once_the_other_ranks_have_ended():
    (ours, theirs), ending, ended = socket.socketpair(), threading.Event(), threading.Event()

    def end():
        ending.set()
        time.sleep(0.1)
        ended.set()

    crew = Crew(Placement([Rank(ours, Seat(), "here", lambda: "died.")], LOOPBACK, end), 60, 60)
    theirs.close()
    assert ending.wait(10)
    with pytest.raises(EngineDeadError, match="died"):
        crew.check()
    assert ended.is_set()
