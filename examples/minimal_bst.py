"""The Belief State Transformer (Hu et al., 2025, arXiv 2410.23506) in one file that needs only torch.

    python examples/minimal_bst.py

It learns to find the path from the centre of a star graph to a tip, in about a minute on a laptop.
Shapes: B rows, T tokens, C channels, P pairs of a prefix and a suffix.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ARMS, EDGES_PER_ARM, LABELS = 2, 4, 10
BAR, SLASH, EQUALS, EOS = range(LABELS, LABELS + 4)
PROMPT = 3 * ARMS * EDGES_PER_ARM + 3  # tokens up to and including the `=`
C, HEADS = 64, 2


def star_graphs(B: int, distance: int = EDGES_PER_ARM) -> Tensor:
    """Rows of `a b | c d | ... / centre goal = path EOS`, with the goal `distance` edges from the centre."""
    # The centre, then each arm in turn.
    nodes = torch.rand(B, LABELS).argsort()[:, : 1 + ARMS * EDGES_PER_ARM]
    edge = torch.rand(B, ARMS * EDGES_PER_ARM).argsort()  # in random order; edge e leads out to node e + 1
    inner, outer = nodes.gather(1, edge * (edge % EDGES_PER_ARM > 0)), nodes.gather(1, edge + 1)
    edges = torch.stack([inner, outer, torch.full_like(edge, BAR)], dim=2).flatten(1)[:, :-1]
    path, column = nodes[:, : 1 + distance], torch.ones(B, 1, dtype=torch.long)
    return torch.cat([edges, SLASH * column, path[:, [0, -1]], EQUALS * column, path, EOS * column], dim=1)


def rotate(x: Tensor) -> Tensor:
    """Rotary positions on (B, heads, T, D). With so large a base, a node is found at any distance."""
    T, D = x.shape[-2:]
    angles = torch.arange(T)[:, None] * 1e20 ** -(torch.arange(0, D, 2) / D)
    (first, second), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width, bias=False), nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * value)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn_norm, self.mlp_norm, self.mlp = nn.RMSNorm(C, 1e-5), nn.RMSNorm(C, 1e-5), MLP(C)
        self.qkv, self.out = nn.Linear(C, 3 * C, bias=False), nn.Linear(C, C, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attn_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = (rotate(F.rms_norm(t, t.shape[-1:], eps=1e-5)) for t in (q, k))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Encoder(nn.Module):
    """A GPT without its embedding and its output layer: (B, T, C) -> (B, T, C)."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.blocks, self.norm = nn.Sequential(*(Block() for _ in range(layers))), nn.RMSNorm(C, 1e-5)

    def forward(self, x: Tensor) -> Tensor:
        # Half of the channels come from the token before, so that an edge's two nodes arrive together.
        own, passed_on = x.chunk(2, dim=-1)
        return self.norm(self.blocks(torch.cat([own, F.pad(passed_on, (0, 0, 1, -1))], dim=-1)))


class BST(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token_embedding, self.lm_head = nn.Embedding(EOS + 1, C), nn.Linear(C, EOS + 1, bias=False)
        self.forward_encoder, self.backward_encoder = Encoder(layers=5), Encoder(layers=1)
        self.head, self.head_norm = MLP(2 * C), nn.RMSNorm(2 * C, 1e-5)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def prefixes(self, tokens: Tensor) -> Tensor:
        """f[i] has read the tokens up to and including i."""
        return self.forward_encoder(self.token_embedding(tokens))

    def suffixes(self, tokens: Tensor) -> Tensor:
        """b[j] has read the tokens from the last one back to j. A lone EOS stands for the empty suffix."""
        return self.backward_encoder(self.token_embedding(tokens.flip(1))).flip(1)

    def predict(self, f: Tensor, b: Tensor) -> Tensor:
        """(..., 2, vocabulary) logits of the token after the prefix, and of the one before the suffix."""
        x = torch.cat([f, b], dim=-1)
        return self.lm_head(self.head_norm(x + self.head(x)).unflatten(-1, (2, C)))

    def loss(self, tokens: Tensor) -> Tensor:
        """Every prefix meets every suffix of the answer, if a token lies between them."""
        answer = tokens[:, PROMPT - 1 :]  # from the `=` to the EOS
        f, b = self.prefixes(tokens)[:, PROMPT - 1 :], self.suffixes(answer)
        i, j = torch.triu_indices(answer.size(1), answer.size(1), offset=2)  # (P,) each
        targets = torch.stack([answer[:, i + 1], answer[:, j - 1]], dim=-1)  # (B, P, 2)
        return F.cross_entropy(self.predict(f[:, i], b[:, j]).flatten(0, 2), targets.flatten())

    @torch.no_grad()
    def write(self, tokens: Tensor, count: int) -> Tensor:
        """Greedy decoding with the empty suffix: the backward encoder was needed only to teach the forward one."""
        no_suffix = self.suffixes(torch.full((len(tokens), 1), EOS))[:, 0]
        for _ in range(count):
            next_logits = self.predict(self.prefixes(tokens)[:, -1], no_suffix)[:, 0]
            tokens = torch.cat([tokens, next_logits.argmax(dim=-1, keepdim=True)], dim=1)
        return tokens


@torch.no_grad()
def muon_step(momenta: dict[nn.Parameter, Tensor], rate: float) -> None:
    """Muon (Jordan et al., 2024). torch.optim's works in bfloat16, which most CPUs only emulate."""
    for weight, momentum in momenta.items():
        assert weight.grad is not None
        update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9)
        update /= update.norm() + 1e-7
        for _ in range(5):  # Newton-Schulz steps, which bring every singular value near 1
            gram = update.T @ update
            update = 3.4445 * update + update @ (2.0315 * gram @ gram - 4.775 * gram)
        weight.sub_(rate * 0.2 * max(weight.shape) ** 0.5 * update)  # scaled to the size of AdamW's


def train(seed: int = 0, most_steps: int = 800) -> float:
    """Returns the share of new graphs in which the model finds the whole path."""
    torch.manual_seed(seed)
    model, test, accuracy = BST(), star_graphs(256), 0.0
    hidden = ("qkv.weight", "out.weight", "up.weight", "down.weight")
    momenta = {p: torch.zeros_like(p) for name, p in model.named_parameters() if name.endswith(hidden)}
    adamw = torch.optim.AdamW([p for p in model.parameters() if p not in momenta], 1e-2, betas=(0.9, 0.95))
    for step in range(1, most_steps + 1):
        distance = min(EDGES_PER_ARM, int(2 + step / 100 + torch.rand(())))  # the goal starts near the centre
        loss = model.loss(star_graphs(64, distance))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        muon_step(momenta, rate=3e-3)
        model.zero_grad()
        if step % 50 == 0:
            written = model.write(test[:, :PROMPT], EDGES_PER_ARM + 1)
            accuracy = (written == test[:, :-1]).all(dim=1).float().mean().item()
            print(
                f"step {step}: loss {loss.item():.3f}, right paths {accuracy:.0%} (a guess gets {1 / ARMS:.0%})"
            )
            if accuracy >= 0.98:
                break
    return accuracy


if __name__ == "__main__":
    train()
