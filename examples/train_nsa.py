"""Train a tiny language model whose attention is `NativeSparseAttention`, then decode from it.

Each sequence repeats a random phrase, so the loss can fall only as far as attention learns to look
back. Run it with `--compile` for `torch.compile`. It uses a GPU if there is one.
"""

import argparse

import torch
from torch import Tensor, nn

from cann_ops_tilelang import NativeSparseAttention
from cann_ops_tilelang.attention.nsa import NSACache

VOCABULARY, HIDDEN, PHRASE = 64, 128, 8
LENGTHS = (200, 120, 160)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.norm = nn.RMSNorm(HIDDEN)
        self.attention = NativeSparseAttention(
            HIDDEN, 4, 1, 64, rope_theta=100.0, block_size=32, topk=4, window_size=32
        )
        self.head = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, tokens: Tensor, cu_seqlens: Tensor, cache: NSACache | None = None) -> Tensor:
        x = self.embedding(tokens)
        return self.head(x + self.attention(self.norm(x), cu_seqlens, cache))


def make_batch(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Packed tokens, the next token of each, and the sequences' offsets."""
    texts = [torch.randint(VOCABULARY, (PHRASE,))[torch.arange(n + 1) % PHRASE] for n in LENGTHS]
    tokens, targets = torch.cat([t[:-1] for t in texts]), torch.cat([t[1:] for t in texts])
    cu_seqlens = torch.tensor([0, *LENGTHS]).cumsum(0).int()
    return tokens.to(device), targets.to(device), cu_seqlens.to(device)


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def train(model: Model, device: torch.device, steps: int, compiled: bool) -> None:
    run = torch.compile(model, fullgraph=True) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(steps + 1):
        tokens, targets, cu_seqlens = make_batch(device)
        with autocast(device):
            loss = nn.functional.cross_entropy(run(tokens, cu_seqlens), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:4}: loss {loss.item():.3f}")


@torch.no_grad()
def continue_text(model: Model, device: torch.device) -> None:
    prompt = make_batch(device)[0][: 5 * PHRASE]
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    cache = model.attention.new_cache(sequences=1, max_length=6 * PHRASE, dtype=dtype)
    tokens, decoded = prompt, []
    for _ in range(PHRASE):
        cu_seqlens = torch.tensor([0, len(tokens)], dtype=torch.int32, device=device)
        with autocast(device):
            tokens = model(tokens, cu_seqlens, cache)[-1:].argmax(1)
        decoded.append(tokens.item())
    print(f"phrase:  {prompt[:PHRASE].tolist()}\ndecoded: {decoded}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    model = Model().to(device)
    train(model, device, args.steps, args.compile)
    continue_text(model, device)


if __name__ == "__main__":
    main()
