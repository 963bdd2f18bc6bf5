"""What the server does wrong on purpose."""

from dataclasses import dataclass, field

# "429", "503" or any other status: answered so, and not carried out
# "reset":   the connection drops, and the request is not carried out
# "stall":   half of the reply is sent, then nothing more
# "trickle": the body is sent at 100 bytes a second
# "lost":    carried out, then the connection drops
# "cut":     half of the reply is sent, then the connection drops
# "corrupt": one bit of an object's bytes flips on the way, up or down
PASSING = ("429", "503", "reset", "lost", "cut")


@dataclass
class Faults:
    latency: float = 0.0  # seconds added to every request
    page_latency: float = 0.0  # and to each page of a listing on top
    shares: dict[str, float] = field(default_factory=dict)  # of all requests, by fault
    stalled_downloads: float = 0.0  # the share of them that "stall"
    page_size: int = 1000
    short_pages: bool = False  # pages of any length, and some empty
    short_chunks: bool = False  # only part of an upload's chunk is kept
    capacity: int | None = None  # requests at once, above which the answer is 429

    @classmethod
    def failing(cls, share, **others):
        """Fail this share of requests, in every way that a client should ride out at once."""
        return cls(shares=dict.fromkeys(PASSING, share / len(PASSING)), **others)

    def draw(self, random):
        point = random.random()
        for fault, share in self.shares.items():
            point -= share
            if point < 0:
                return fault
        return None
