// The kernels that treat each token, or each head, by itself.
#pragma once

#include "arithmetic.h"

namespace lowering {
namespace {

LOWERING_INLINE float rms_factor(const float* x, Index width, float epsilon) {
  return 1 / __builtin_sqrtf(dot(x, x, width) / width + epsilon);
}

void rms_norm(const RmsNormProblem& p, const Workers& workers) {
  for_each_row(workers, p.runs, p.width, [&](Index run) {
    const float* x = p.x + run * p.width;
    const float factor = rms_factor(x, p.width, p.epsilon);
    for_each_vector(p.width, [&](Index i, Index n) {
      store(p.output + run * p.width + i, load(x + i, n) * factor * load(p.scale + i, n), n);
    });
  });
}

void rotary(const RotaryProblem& p, const Workers& workers) {
  const Index width = p.heads * p.head_width;
  for_each_row(workers, p.tokens, width, [&](Index token) {
    if (2 * p.pairs < p.head_width) convert(p.x + token * width, p.output + token * width, width);
    for_each_vector(p.pairs, [&](Index i, Index n) {
      const Floats cos = load(p.cos + token * p.pairs + i, n);
      const Floats sin = load(p.sin + token * p.pairs + i, n);
      for (Index head = token * p.heads; head < (token + 1) * p.heads; ++head) {
        const Index first = head * p.head_width + i, second = first + p.pairs;
        const Floats a = load(p.x + first, n), b = load(p.x + second, n);
        store(p.output + first, a * cos - b * sin, n);
        store(p.output + second, b * cos + a * sin, n);
      }
    });
  });
}

void gated_units(const GatedUnitProblem& p, const Workers& workers) {
  constexpr Index kRun = 1024;
  for_each_row(workers, divide_up(p.size, kRun), kRun, [&](Index run) {
    const Index start = run * kRun;
    for_each_vector(least(kRun, p.size - start), [&](Index i, Index n) {
      const Floats gate = load(p.gate + start + i, n), up = load(p.up + start + i, n);
      store(p.output + start + i, gated_unit(gate, up, p.gelu), n);
    });
  });
}

void loop_gate(const LoopGateProblem& p, const Workers& workers) {
  for_each_row(workers, p.tokens, p.heads * p.head_width, [&](Index token) {
    const float* x = p.x + token * p.heads * p.head_width;
    float* gates = p.output + token * p.heads;
    for (Index head = 0; head < p.heads; ++head) {
      gates[head] = dot(x + head * p.head_width, p.weight + head * p.head_width, p.head_width);
    }
    for_each_vector(p.heads, [&](Index i, Index n) {
      store(gates + i, sigmoid(load(gates + i, n) + load(p.bias + i, n)), n);
    });
  });
}

void gated_residual(const GatedResidualProblem& p, const Workers& workers) {
  for_each_row(workers, p.heads, p.head_width, [&](Index head) {
    const float gate = p.gate[head];
    for_each_vector(p.head_width, [&](Index offset, Index n) {
      const Index i = head * p.head_width + offset;
      store(p.output + i, gate * load(p.a + i, n) + (1 - gate) * load(p.b + i, n), n);
    });
  });
}

}  // namespace
}  // namespace lowering
