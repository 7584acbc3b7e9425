// LoopAttention, and plain attention as its own branch alone: the plan, and the two launches.
#include "attend.h"
#include "finish.h"

namespace lowering::cuda {
namespace {

const char* fault_of(const Problem& p) {
  if (p.head_width < 8 || p.head_width > kWidestHead || p.head_width % 8) {
    return "expected a head width that is a multiple of 8, up to 128";
  }
  if (std::min({p.heads, p.group, p.slots}) < 1 || std::min({p.batch, p.queries, p.window}) < 0 ||
      p.queries > p.appended || (p.first_keys && p.first_slots < 1)) {
    return "expected caches that are allocated in advance, and a new key for each query";
  }
  if (std::max({p.slots, p.first_slots, p.appended * p.group, p.batch * p.heads}) > 1 << 30) {
    return "expected at most 2 ** 30 tokens and heads";
  }
  const Index context = p.first_keys ? p.first_slots : p.appended;
  if (p.slots < std::min(p.window ? p.window : context, context)) {
    return "expected a cache with room for the context or the window";
  }
  return nullptr;
}

bool is_step(const Problem& problem) {
  return problem.queries * problem.group <= kStepRows ||
         static_cast<Type>(problem.type) == Type::kFloat32;
}

// Keys are split until the blocks fill the device once. The split follows the caches' sizes and not
// the lengths, which a replayed graph does not know.
Plan plan_of(const Problem& problem, void* workspace) {
  const int rows = problem.queries * problem.group;
  const int row_tiles = ceiling(rows, is_step(problem) ? kStepRows : kPromptRows);
  const Index blocks = std::max<Index>(problem.batch * problem.heads * row_tiles, 1);
  const Index parts = kResidentBlocks * multiprocessor_count() / blocks;

  const Index reach = problem.window ? std::min(problem.window, problem.slots) : problem.slots;
  const Index own_tiles = ceiling(reach, kTileKeys);
  const Index first_tiles = problem.first_keys ? ceiling(problem.first_slots, kTileKeys) : 0;
  const Index own_parts = parts * own_tiles / (own_tiles + first_tiles);
  const auto within = [](Index wanted, Index tiles) -> int {
    return std::min(std::clamp<Index>(wanted, 1, kMostParts), tiles);
  };
  return {rows, row_tiles, within(parts - own_parts, first_tiles), within(own_parts, own_tiles),
          static_cast<Four*>(workspace)};
}

template <class Shape>
const char* launch_attend(const Problem& problem, const Plan& plan, void* stream) {
  const Index blocks = problem.batch * problem.heads * plan.row_tiles * plan.parts();
  const float scale = M_LOG2E / std::sqrt(problem.head_width);
  return launch(attend<Shape>, {blocks * kThreads, stream, Shape::kSharedBytes}, problem, plan,
                scale);
}

template <class T, int kWidth>
const char* launch_attend(const Problem& problem, const Plan& plan, void* stream) {
  static_assert(StepTiling<T, kWidth>::kRows == kStepRows);
  if constexpr (sizeof(T) == 2) {
    static_assert(PromptTiling<T, kWidth>::kRows == kPromptRows);
    if (!is_step(problem)) return launch_attend<PromptTiling<T, kWidth>>(problem, plan, stream);
  }
  return launch_attend<StepTiling<T, kWidth>>(problem, plan, stream);
}

}  // namespace
}  // namespace lowering::cuda

using namespace lowering;
using namespace lowering::cuda;

int64_t LoweringAttentionWorkspaceBytes(const Problem* problem) {
  if (fault_of(*problem)) return 0;
  const Plan plan = plan_of(*problem, nullptr);
  const Index partials = problem->batch * problem->heads * plan.rows * plan.parts();
  return partials * (problem->head_width / 4 + 1) * sizeof(Four);
}

const char* LoweringAttention(const Problem* problem, void* workspace, void* stream) {
  const Problem& p = *problem;
  if (const char* fault = fault_of(p)) return fault;
  if (!aligned(p.query, p.new_keys, p.new_values, p.keys, p.values, p.first_keys, p.first_values,
               p.gate_weight, p.output, workspace)) {
    return "expected tensors that start on a multiple of 16 bytes";
  }
  const Plan plan = plan_of(p, workspace);
  return with_type(p.type, [&]<class T>(T) {
    const char* error = p.head_width <= 64 ? launch_attend<T, 64>(p, plan, stream)
                                           : launch_attend<T, kWidestHead>(p, plan, stream);
    if (error) return error;
    // Starting early is safe only behind `attend`, which writes nothing that is read early.
    const Index warps = p.batch * p.heads * (plan.rows + p.appended);
    return launch(finish<T>, {warps * kWarp, stream, 0, plan.rows > 0}, p, plan);
  });
}
