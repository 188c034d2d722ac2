// See expr/option_fields.hpp.
#pragma once

#include "expr/option_fields.hpp"
#include "named/named.hpp"

namespace warploom::named {

// clang-format off
template <class Visit>
void visit_fields(ProductRequest& whole, const Visit& visit) WL_FIELDS(x, weight, options, top_k)
    template <class Visit>
void visit_fields(SpatialRequest& whole, const Visit& visit) WL_FIELDS(window, sliding, groups)
    // clang-format on

    /// All but the operation's name, which a request does not own.
    template <class Visit>
    void visit_fields(Request& whole, const Visit& visit) {
  WL_AGAIN(WL_VISIT(variant, flag, batch_invariant, quantization, product, spatial))
}

}  // namespace warploom::named
