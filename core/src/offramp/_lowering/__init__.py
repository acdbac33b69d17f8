"""From a graph to partitions: claims, schedule, layout and linking."""
