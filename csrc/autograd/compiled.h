// Lets an operator inside a compiled backward reach the parameters. The graph returns None for
// their gradients, and would round them to the parameters' dtype if it did return them.
#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "slot.h"

namespace fused_wgrad {

// Adds to what the running node returns. A hook in Python cannot replace a None.
struct HandOver : torch::autograd::FunctionPostHook {
  struct Entry {
    int pass;
    size_t edge;
    Tensor gradient;
  };

  variable_list operator()(const variable_list& returned, const variable_list&) override {
    variable_list outputs = returned;
    for (auto& [pass, edge, gradient] : std::exchange(entries, {})) {
      if (pass != torch::autograd::get_current_graph_task_id()) continue;  // that pass raised
      if (at::GradMode::is_enabled()) {
        const py::gil_scoped_acquire locked;
        gradient = callback("refuse_double_backward")(gradient).cast<Tensor>();
      }
      outputs[edge] = outputs[edge].defined() ? outputs[edge] + gradient : std::move(gradient);
    }
    return outputs;
  }

  std::vector<Entry> entries;
};

// One of the running node's inputs, found from the tensor that its forward saved.
class GraphInput {
 public:
  explicit GraphInput(const MaybeTensor& saved) {
    if (!saved) return;
    const auto node = torch::autograd::get_current_node();
    // Autograd gives even an offloaded copy of a saved leaf the original's accumulator.
    const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(*saved);
    const bool found =
        node && (find(*node, [&](const auto& leaf) { return &leaf == accumulator.get(); }) ||
                 find(*node, [&](const auto& leaf) { return is_same(leaf.variable, *saved); }));
    TORCH_CHECK(found, "a compiled backward cannot find its parameter of shape ", saved->sizes(),
                ". Under compiled autograd, set torch._dynamo.config.compiled_autograd before the "
                "forward is compiled. Otherwise convert with fuse_compiled=False.");
  }

  Tensor parameter;

  void hand_over(const MaybeTensor& gradient) const {
    if (!gradient || !gradient->defined()) return;
    const auto node = torch::autograd::get_current_node();
    HandOver* hook = nullptr;
    for (const auto& each : node->post_hooks()) {
      if (hook == nullptr) hook = dynamic_cast<HandOver*>(each.get());
    }
    if (hook == nullptr) {
      auto made = std::make_unique<HandOver>();
      hook = made.get();
      node->add_post_hook(std::move(made));
    }
    // The engine casts a node's results before it runs the hooks.
    const at::ScalarType dtype = parameter.grad_dtype().value_or(gradient->scalar_type());
    hook->entries.push_back(
        {torch::autograd::get_current_graph_task_id(), edge_, gradient->to(dtype)});
  }

 private:
  // Whether exactly one leaf matches.
  template <typename Match>
  bool find(const Node& node, Match matches) {
    parameter.reset();
    for (size_t edge = 0; edge < node.num_outputs(); ++edge) {
      const Node* next = node.next_edge(edge).function.get();
      if (next == nullptr || typeid(*next) != typeid(torch::autograd::AccumulateGrad)) continue;
      const auto& leaf = static_cast<const torch::autograd::AccumulateGrad&>(*next);
      if (!matches(leaf)) continue;
      if (parameter.defined() && !parameter.is_same(leaf.variable)) return false;
      parameter = leaf.variable;
      edge_ = edge;
    }
    return parameter.defined();
  }

  // A graph may save an alias of its input.
  static bool is_same(const Tensor& leaf, const Tensor& saved) {
    return is_plain(leaf) && leaf.is_alias_of(saved) &&
           leaf.storage_offset() == saved.storage_offset() && leaf.sizes() == saved.sizes();
  }

  size_t edge_ = 0;
};

}  // namespace fused_wgrad
