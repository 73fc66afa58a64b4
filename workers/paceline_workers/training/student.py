"""The drafter in trainable form: many blocks of one answer in a single differentiable pass."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline_kernels.reference import rotate
from paceline_workers.checkpoints.drafter import CONFIDENCE, MARKOV_IN, MARKOV_OUT, DrafterConfig
from paceline_workers.checkpoints.stack import Stack
from paceline_workers.checkpoints.target import EMBEDDING, TargetCheckpoint
from paceline_workers.models.rope import rope_angles


def _matrix(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(linear.weight, std=gain * inputs**-0.5)
    return linear


class _Layer(nn.Module):
    """Its parameters are named as in a checkpoint."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        width, inner, eps = stack.hidden_size, stack.intermediate_size, stack.rms_norm_eps
        self.head_dim = dim = stack.head_dim
        queries, keys = stack.num_attention_heads * dim, stack.num_key_value_heads * dim
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.self_attn = nn.ModuleDict({
            "q_proj": _matrix(width, queries),
            "k_proj": _matrix(width, keys),
            "v_proj": _matrix(width, keys),
            "o_proj": _matrix(queries, width, gain=0.05),
            "q_norm": nn.RMSNorm(dim, eps),
            "k_norm": nn.RMSNorm(dim, eps),
        })  # fmt: skip
        self.mlp = nn.ModuleDict({
            "gate_proj": _matrix(width, inner),
            "up_proj": _matrix(width, inner),
            "down_proj": _matrix(inner, width, gain=0.05),
        })  # fmt: skip

    def forward(self, x: Tensor, context: Tensor, angles: Tensor, visible: Tensor) -> Tensor:
        """`angles` and the columns of `visible` cover the context's rows and then those of `x`."""
        attention, mlp, heads = self.self_attn, self.mlp, (-1, self.head_dim)
        normed = self.input_layernorm(x)
        sources = torch.cat([context, normed])
        queries = attention["q_norm"](attention["q_proj"](normed).unflatten(1, heads))
        keys = attention["k_norm"](attention["k_proj"](sources).unflatten(1, heads))
        values = attention["v_proj"](sources).unflatten(1, heads)
        q, k, v = (
            rows.transpose(0, 1)[None]
            for rows in (rotate(queries, angles[len(context) :]), rotate(keys, angles), values)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        x = torch.add(x, attention["o_proj"](attended[0].transpose(0, 1).flatten(1)))
        normed = self.post_attention_layernorm(x)
        gated = functional.silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed)
        return torch.add(x, mlp["down_proj"](gated))


class Student(nn.Module):
    """Each Markov table is a map of the target's own embeddings plus a part of the token's own.

    Rare tokens so get sensible rows from little data. `export` folds the two parts together.
    """

    embedding: Tensor
    head: Tensor
    teacher_norm: Tensor
    token_ids: Tensor
    columns: Tensor
    """Each target token's column in the draft vocabulary, or one past the last."""
    feature_scale: Tensor
    angles: Tensor

    def __init__(
        self,
        config: DrafterConfig,
        target: TargetCheckpoint,
        token_ids: Tensor,
        feature_scale: Tensor,
    ) -> None:
        super().__init__()
        self.config = config
        stack, rank, drafted = config.stack, config.markov_rank, len(token_ids)
        width = stack.hidden_size
        columns = torch.full((target.config.vocab_size,), drafted)
        columns[token_ids] = torch.arange(drafted)
        frozen = {
            "embedding": target.weights[EMBEDDING].float(),
            "head": target.weights[target.config.head][token_ids].float(),
            "teacher_norm": target.weights["model.norm.weight"].float(),
            "token_ids": token_ids,
            "columns": columns,
            "feature_scale": feature_scale,
            "angles": rope_angles(
                stack.rope, stack.head_dim, stack.max_position_embeddings + config.block_size
            ),
        }
        for name, tensor in frozen.items():
            self.register_buffer(name, tensor, persistent=False)

        self.fc = _matrix(len(config.taps) * width, width)
        self.hidden_norm = nn.RMSNorm(width, stack.rms_norm_eps)
        self.layers = nn.ModuleList(_Layer(stack) for _ in range(stack.num_hidden_layers))
        self.norm = nn.RMSNorm(width, stack.rms_norm_eps)
        self.norm.weight.data = 0.3 * self.teacher_norm
        self.markov_in = _matrix(width, rank)
        self.markov_out = _matrix(rank, width, gain=0.01)
        self.own_markov_in = nn.Parameter(torch.zeros(drafted + 1, rank))
        self.own_markov_out = nn.Parameter(torch.zeros(drafted, rank))
        self.confidence = nn.Linear(width + rank, 1)

    def forward(self, features: Tensor, anchors: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Corrected logits [blocks, rows, draft vocabulary] and confidence logits [blocks, rows].

        `anchors` holds each block's position, and `previous` the true token before each draft.
        """
        blocks, rows = previous.shape
        window = self.config.masks[0].window or len(features) + rows
        first, last = max(0, int(anchors.min()) - window), int(anchors.max())
        context = self.hidden_norm(self.fc(features[first:last].float() * self.feature_scale))

        earlier = torch.arange(first, last, device=anchors.device)
        positions = (anchors[:, None] + torch.arange(rows, device=anchors.device)).flatten()
        start = anchors.repeat_interleave(rows)
        every = torch.cat([earlier, positions])
        visible = torch.cat([earlier < start[:, None], start == start[:, None]], dim=1)
        visible &= (positions[:, None] - every).abs() < window

        tokens = previous.clone()
        tokens[:, 1:] = self.config.mask_token_id
        x = self.embedding[tokens.flatten()]
        for layer in self.layers:
            x = layer(x, context, self.angles[every], visible)
        hidden = self.norm(x).view(blocks, rows, -1)

        message = self._markov_rows(previous)
        logits = (hidden + self.markov_out(message)) @ self.head.T + message @ self.own_markov_out.T
        return logits, self.confidence(torch.cat([hidden, message], dim=-1).detach()).squeeze(-1)

    def teacher_logits(self, features: Tensor) -> Tensor:
        """The target's logits over the draft vocabulary, from the last tap."""
        final = features[:, -len(self.teacher_norm) :].float()
        eps = self.config.stack.rms_norm_eps
        return functional.rms_norm(final, final.shape[1:], self.teacher_norm, eps) @ self.head.T

    def matrices(self) -> list[nn.Parameter]:
        """The hidden-to-hidden weights, which suit Muon."""
        modules = (self.fc, self.layers, self.markov_in, self.markov_out)
        return [weight for module in modules for weight in module.parameters() if weight.ndim == 2]

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        """The tensors of an ordinary DSpark checkpoint."""
        every_token = torch.arange(len(self.embedding), device=self.embedding.device)
        return dict(self.layers.named_parameters(prefix="layers")) | {
            "fc.weight": self.fc.weight * self.feature_scale,
            "hidden_norm.weight": self.hidden_norm.weight,
            "norm.weight": self.norm.weight,
            MARKOV_IN: self._markov_rows(every_token),
            MARKOV_OUT: self.head @ self.markov_out.weight + self.own_markov_out,
            f"{CONFIDENCE}.weight": self.confidence.weight,
            f"{CONFIDENCE}.bias": self.confidence.bias,
            "d2t": self.token_ids,
        }

    def _markov_rows(self, tokens: Tensor) -> Tensor:
        embedded = functional.rms_norm(self.embedding[tokens], self.embedding.shape[1:])
        return self.own_markov_in[self.columns[tokens]].add(self.markov_in(embedded))
