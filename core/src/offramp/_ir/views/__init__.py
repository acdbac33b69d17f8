"""Op views: one meaning for many ATen overloads. `offramp.sdk.ops` exports them."""
