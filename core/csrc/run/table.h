// Pairs each rule with every format that codes its buffers, at compile time.
#pragma once

#include <type_traits>

#include "step.h"

namespace leanadam {
namespace {

struct Steppers {
  Stepper items[64]{};
  int count = 0;

  template <class... Rules, class Formats>
  constexpr Steppers(List<Rules...>, Formats formats) {
    (add_rule<Rules>(formats), ...);
  }

 private:
  template <class Rule, class... Formats>
  constexpr void add_rule(List<Formats...>) {
    (match<Rule>(Formats{}, List<>{}), ...);
  }

  // Takes the format's codecs one by one, until their kinds are the rule's.
  template <class Rule, int kId, class Next, class... Rest, class... Taken>
  constexpr void match(Format<kId, Next, Rest...>, List<Taken...>) {
    if constexpr (std::is_same_v<typename Rule::Buffers, List<typename Taken::Kind..., typename Next::Kind>>) {
      add<Rule, Taken..., Next>(kId);
    } else if constexpr (sizeof...(Rest) > 0) {
      match<Rule>(Format<kId, Rest...>{}, List<Taken..., Next>{});
    }
  }

  template <class Rule, class First, class... Later>
  constexpr void add(int format) {
    static_assert(sizeof(Rule) <= sizeof Scalars::of_rule);
    Stepper& stepper = items[count++];
    stepper = {Rule::kName, 3 + sizeof(Rule) / sizeof(float),  1 + sizeof...(Later), format, First::kStripSize, 0,
               {},          step_blocks<Rule, First, Later...>};
    const auto append = [&](const auto& specs) {
      for (const TensorSpec& spec : specs) stepper.tensors[stepper.tensor_count++] = spec;
    };
    append(First::kTensors), (append(Later::kTensors), ...);
  }
};

}  // namespace
}  // namespace leanadam
