"""The drafter in trainable form: many blocks of one answer in a single differentiable pass."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline_kernels.formats import dense
from paceline_kernels.reference import rotate
from paceline_workers.checkpoints.drafters import BlockConfig
from paceline_workers.checkpoints.stack import EMBEDDING, FINAL_NORM, Stack
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.models.rope import rope_angles
from paceline_workers.training.heads import HeadOutput, Vocabulary, matrix, trainable_head


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Each block attends to the context and to itself, and spends nothing on the other blocks.

    `mask` is [blocks, rows, context], and minus infinity where a row may not look.
    """
    (blocks, rows, length), (_, heads, dim) = mask.shape, keys.shape
    q = (queries * dim**-0.5).view(blocks, rows, heads, -1, dim)
    own_keys, own_values = (x[length:].view(blocks, rows, heads, dim) for x in (keys, values))
    far = torch.einsum("brhgd,khd->hgbrk", q, keys[:length]) + mask.to(values.dtype)
    near = torch.einsum("brhgd,bkhd->hgbrk", q, own_keys)
    far, near = torch.cat([far, near], dim=-1).softmax(-1).split([length, rows], dim=-1)
    mixed = torch.einsum("hgbrk,khd->brhgd", far, values[:length])
    return (mixed + torch.einsum("hgbrk,bkhd->brhgd", near, own_values)).reshape(blocks * rows, -1)


class _Layer(nn.Module):
    """Its parameters are named as in a checkpoint."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        width, eps, shapes = stack.hidden_size, stack.rms_norm_eps, stack.shapes()
        self.head_dim = dim = stack.attentions[0].head_dim
        queries, keys, inner = (
            shapes[f"layers.0.{name}_proj.weight"][0]
            for name in ("self_attn.q", "self_attn.k", "mlp.up")
        )
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.self_attn = nn.ModuleDict({
            "q_proj": matrix(width, queries),
            "k_proj": matrix(width, keys),
            "v_proj": matrix(width, keys),
            "o_proj": matrix(queries, width, gain=0.05),
            "q_norm": nn.RMSNorm(dim, eps),
            "k_norm": nn.RMSNorm(dim, eps),
        })  # fmt: skip
        self.mlp = nn.ModuleDict({
            "gate_proj": matrix(width, inner),
            "up_proj": matrix(width, inner),
            "down_proj": matrix(inner, width, gain=0.05),
        })  # fmt: skip

    def forward(self, x: Tensor, context: Tensor, angles: Tensor, mask: Tensor) -> Tensor:
        """`angles` cover the context's rows and then those of `x`. `mask` is `_attend`'s."""
        attention, mlp, heads = self.self_attn, self.mlp, (-1, self.head_dim)
        normed = self.input_layernorm(x)
        sources = torch.cat([context, normed])
        queries = attention["q_norm"](attention["q_proj"](normed).float().unflatten(1, heads))
        keys = attention["k_norm"](attention["k_proj"](sources).float().unflatten(1, heads))
        values = attention["v_proj"](sources).unflatten(1, heads)
        queries, keys = rotate(queries, angles[len(context) :]), rotate(keys, angles)
        x = torch.add(x, attention["o_proj"](_attend(queries, keys, values, mask)))
        normed = self.post_attention_layernorm(x)
        gated = functional.silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed)
        return torch.add(x, mlp["down_proj"](gated))


class Student(nn.Module):
    embedding: Tensor
    head: Tensor
    teacher_norm: Tensor
    token_ids: Tensor
    columns: Tensor
    feature_scale: Tensor
    angles: Tensor

    def __init__(
        self,
        config: BlockConfig,
        target: TargetCheckpoint,
        token_ids: Tensor,
        feature_scale: Tensor,
    ) -> None:
        super().__init__()
        self.config, self._softcap = config, target.config.stack.final_logit_softcapping
        stack, drafted = config.stack, len(token_ids)
        width, attention = stack.hidden_size, stack.attentions[0]
        columns = torch.full((target.config.vocab_size,), drafted)
        columns[token_ids] = torch.arange(drafted)
        frozen = {
            "embedding": target.weights[EMBEDDING].float(),
            "head": dense(target.weights.matrix(target.config.head)[token_ids]).float(),
            "teacher_norm": target.weights[FINAL_NORM].float(),
            "token_ids": token_ids,
            "columns": columns,
            "feature_scale": feature_scale,
            "angles": rope_angles(
                attention.rope,
                attention.head_dim,
                stack.max_position_embeddings + config.block_size,
            ),
        }
        for name, tensor in frozen.items():
            self.register_buffer(name, tensor, persistent=False)

        self.fc = matrix(len(config.taps) * width, width)
        self.hidden_norm = nn.RMSNorm(width, stack.rms_norm_eps)
        self.layers = nn.ModuleList(_Layer(stack) for _ in stack.layers)
        self.norm = nn.RMSNorm(width, stack.rms_norm_eps)
        self.norm.weight.data = 0.3 * self.teacher_norm
        self.correction = trainable_head(config.head, self._words)

    def forward(self, features: Tensor, anchors: Tensor, previous: Tensor) -> HeadOutput:
        """Every draft of several blocks.

        `anchors` holds each block's position, and `previous` the true token before each draft.
        """
        blocks, rows = previous.shape
        window = self.config.stack.attentions[0].sliding_window or len(features) + rows
        first, last = max(0, int(anchors.min()) - window), int(anchors.max())
        # Each new shape costs a bfloat16 matmul a compilation, so unseen rows round the length up.
        earlier = torch.arange(first, last + (first - last) % 32, device=anchors.device)
        earlier = earlier.clamp(max=last)
        context = self._context(features[earlier])

        positions = anchors[:, None] + torch.arange(rows, device=anchors.device)
        visible = (earlier < anchors[:, None, None]) & (positions[..., None] - earlier < window)
        mask = visible.float().log()
        angles = self.angles[torch.cat([earlier, positions.flatten()])]

        tokens = previous.clone()
        tokens[:, 1:] = self.config.mask_token_id
        x = self.embedding[tokens.flatten()] * self.config.input_embedding_scale
        for layer in self.layers:
            x = layer(x, context, angles, mask)
        hidden = self.norm(x).view(blocks, rows, -1)
        prediction: HeadOutput = self.correction(hidden, previous, self._words)
        return prediction

    def teacher_logits(self, features: Tensor) -> Tensor:
        """The target's logits over the draft vocabulary, from the last tap."""
        final = features[:, -len(self.teacher_norm) :].float()
        eps = self.config.stack.rms_norm_eps
        logits = functional.rms_norm(final, final.shape[1:], self.teacher_norm, eps) @ self.head.T
        return self._softcap * torch.tanh(logits / self._softcap) if self._softcap else logits

    def matrices(self) -> list[nn.Parameter]:
        """The hidden-to-hidden weights, which suit Muon."""
        modules = (self.fc, self.layers, *self.correction.matrices())
        return [weight for module in modules for weight in module.parameters() if weight.ndim == 2]

    @torch.no_grad()
    def attend_nearby(self, tokens: Tensor, features: Tensor) -> None:
        """Start the first layer off attending to the last few positions, given a sample of inputs.

        Queries and the context's keys get one constant part, in RoPE's quickest dimensions. From
        a random start, finding the previous position takes most of a short run.
        """
        layer = self.layers[0]
        assert isinstance(layer, _Layer)
        masks = torch.full_like(tokens[::2], self.config.mask_token_id)
        inputs = {
            "q_proj": layer.input_layernorm(self.embedding[torch.cat([tokens, masks])]),
            "k_proj": self._context(features),
        }
        quick = 3.0 * (torch.arange(layer.head_dim // 2) < layer.head_dim * 3 / 16)
        for name, rows in inputs.items():
            # There are no biases, so find the direction in which every input is nearest to 1.
            moments = rows.T @ rows / len(rows) + 0.02 * torch.eye(rows.shape[1])
            constant = torch.linalg.solve(moments, rows.mean(0))
            weight = layer.self_attn.get_parameter(f"{name}.weight")
            weight.addr_(quick.repeat(len(weight) // len(quick)), constant)

    def memory(self) -> dict[str, Tensor]:
        """All that a later student needs to go on from this one."""
        fixed = {"token_ids": self.token_ids, "feature_scale": self.feature_scale}
        return self.state_dict() | fixed | {"mask": torch.tensor(self.config.mask_token_id)}

    def recall(self, memory: Mapping[str, Tensor]) -> None:
        """The draft vocabularies may differ. A token that is new to it has no rows of its own."""
        self.feature_scale = memory["feature_scale"].clone()
        self.config = self.config.model_copy(update={"mask_token_id": int(memory["mask"])})
        columns = self.columns[memory["token_ids"]]
        kept = columns < len(self.token_ids)
        for name, weight in self.state_dict().items():
            if name.startswith("correction.own_"):
                weight[columns[kept]] = memory[name][: len(kept)][kept]
            else:
                weight.copy_(memory[name])

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        """The tensors of an ordinary checkpoint."""
        return {
            **dict(self.layers.named_parameters(prefix="layers")),
            **self.correction.export(self._words),
            "fc.weight": self.fc.weight * self.feature_scale,
            "hidden_norm.weight": self.hidden_norm.weight,
            FINAL_NORM: self.norm.weight,
            "d2t": self.token_ids,
        }

    def _context(self, features: Tensor) -> Tensor:
        context: Tensor = self.hidden_norm(self.fc(features * self.feature_scale).float())
        return context

    @property
    def _words(self) -> Vocabulary:
        return Vocabulary(self.embedding, self.head, self.columns)
