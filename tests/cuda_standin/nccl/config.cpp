// Reads an ncclConfig_t as each release of NCCL does: it checks the fields that it knows, and
// ignores those that came later.
#include <climits>

#include "cuda_standin/nccl/comm.hpp"

namespace standin {
namespace {

struct NumberField {
  const char* name;
  int ncclConfig_t::* member;
  int since;  // The version that brought it.
  int least;
  int most;
};

struct TextField {
  const char* name;
  const char* ncclConfig_t::* member;
  int since;
};

std::vector<NumberField> number_fields([[maybe_unused]] int version) {
  return {
      {"blocking", &ncclConfig_t::blocking, 21400, 0, 1},
      {"cgaClusterSize", &ncclConfig_t::cgaClusterSize, 21700, 0, INT_MAX},
      {"minCTAs", &ncclConfig_t::minCTAs, 21700, 1, INT_MAX},
      {"maxCTAs", &ncclConfig_t::maxCTAs, 21700, 1, INT_MAX},
      {"splitShare", &ncclConfig_t::splitShare, 21800, 0, 1},
#if NCCL_VERSION_CODE >= 22600
      {"trafficClass", &ncclConfig_t::trafficClass, 22600, INT_MIN, INT_MAX},
#endif
#if NCCL_VERSION_CODE >= 22700
      {"collnetEnable", &ncclConfig_t::collnetEnable, 22700, 0, 1},
      {"CTAPolicy", &ncclConfig_t::CTAPolicy, 22700, 0, version < 22800 ? 1 : 2},
      {"shrinkShare", &ncclConfig_t::shrinkShare, 22700, 0, 1},
      {"nvlsCTAs", &ncclConfig_t::nvlsCTAs, 22700, 1, INT_MAX},
#endif
#if NCCL_VERSION_CODE >= 22800
      {"nChannelsPerNetPeer", &ncclConfig_t::nChannelsPerNetPeer, 22800, 1, 64},
      {"nvlinkCentricSched", &ncclConfig_t::nvlinkCentricSched, 22800, 0, 1},
#endif
  };
}

std::vector<TextField> text_fields() {
  return {
      {"netName", &ncclConfig_t::netName, 21700},
#if NCCL_VERSION_CODE >= 22700
      {"commName", &ncclConfig_t::commName, 22700},
#endif
  };
}

std::map<std::string, std::string>& latest_fields() {
  static auto* const fields = new std::map<std::string, std::string>;
  return *fields;
}

ncclResult_t read_fields(const ncclConfig_t& given, int version, Config& config) {
  if (given.magic != 0xcafebeef) {
    return refuse(ncclInvalidArgument, "the config does not come from NCCL_CONFIG_INITIALIZER");
  }
  config = {};
  for (const NumberField& field : number_fields(version)) {
    const int value = given.*field.member;
    if (version < field.since || value == NCCL_CONFIG_UNDEF_INT) continue;
    if (value < field.least || value > field.most) {
      return refuse(ncclInvalidArgument,
                    std::string("the config's ") + field.name + " is " + std::to_string(value));
    }
    config.fields[field.name] = std::to_string(value);
  }
  // An unset field is INT_MIN, so NCCL also refuses minCTAs without maxCTAs.
  if (given.minCTAs > given.maxCTAs) {
    return refuse(ncclInvalidArgument, "the config's minCTAs is above its maxCTAs");
  }
  for (const TextField& field : text_fields()) {
    const char* value = given.*field.member;
    if (version >= field.since && value != nullptr) config.fields[field.name] = value;
  }
  config.blocking = given.blocking != 0;
  config.split_share = given.splitShare == 1;
  return ncclSuccess;
}

}  // namespace

// Without `given`, `config` keeps what it has: the defaults, or the parent's settings.
ncclResult_t read_config(const ncclConfig_t* given, int version, Config& config) {
  if (given != nullptr) {
    if (const ncclResult_t error = read_fields(*given, version, config)) return error;
  }
  config.blocking = number_from("NCCL_COMM_BLOCKING", config.blocking ? 1 : 0) != 0;
  config.split_share =
      number_from("NCCL_COMM_SPLIT_SHARE_RESOURCES", config.split_share ? 1 : 0) == 1;
  latest_fields() = config.fields;
  return ncclSuccess;
}

std::map<std::string, std::string> last_config() {
  const auto guard = lock();
  return latest_fields();
}

}  // namespace standin
