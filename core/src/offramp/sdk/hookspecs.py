"""The hooks that a plugin implements.

A backend's entry point, in the group `offramp.backends.v1` and under the backend's name, is a
module with these functions, each marked `@hookimpl`. An implementation may leave out arguments
that it does not need. An entry point in `offramp.extensions.v1` adds visitors to the backend that
it is named after, and implements `offramp_node_visitors` alone.

A later release may add hooks, and arguments to these. A plugin that implements a new hook and must
also load in older releases marks it `@hookimpl(optionalhook=True)`.
"""

from offramp._plugin.hookspecs import (
    offramp_backend,
    offramp_compile,
    offramp_describe_machine,
    offramp_export_native,
    offramp_node_visitors,
    offramp_probes,
    offramp_pte_writer,
    offramp_review_partition,
    offramp_runtime_adapter,
    offramp_serializer,
    offramp_validate_op,
)

__all__ = [
    "offramp_backend",
    "offramp_compile",
    "offramp_describe_machine",
    "offramp_export_native",
    "offramp_node_visitors",
    "offramp_probes",
    "offramp_pte_writer",
    "offramp_review_partition",
    "offramp_runtime_adapter",
    "offramp_serializer",
    "offramp_validate_op",
]
