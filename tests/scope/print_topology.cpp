// Joins a job and prints how this rank sees its nodes:  print_topology BACKEND
#include <cohort/cohort.hpp>
#include <cstdio>

namespace {

std::string list(const std::vector<int>& ranks) {
  std::string text;
  for (const int rank : ranks) text += std::to_string(rank);
  return text;
}

std::string place(const cohort::Communicator& comm) {
  return "node " + std::to_string(comm.get_node_rank()) + "/" + std::to_string(comm.get_nnodes()) +
         " local " + std::to_string(comm.get_local_rank()) + "/" +
         std::to_string(comm.get_nproc_per_node()) + " with " + list(comm.ranks_on_node());
}

}  // namespace

int main(int argc, char** argv) {
  const cohort::Parallel parallel(argc > 1 ? argv[1] : "auto");
  const cohort::Communicator world = cohort::world();
  const int rank = world.get_rank();
  const std::string node = list(world.node_group().all_gather_value(rank));
  const std::string cross = list(world.cross_node_group().all_gather_value(rank));
  const std::string reversed = place(world.split(0, -rank).value());
  std::printf("%s; groups %s %s; reversed: %s\n", place(world).c_str(), node.c_str(), cross.c_str(),
              reversed.c_str());
}
