// Includes everything that an application or a backend needs, except the optional headers
// torch.hpp, mpi.hpp and dlpack.hpp.
#pragma once

#include "cohort/accelerator.hpp"
#include "cohort/call_batch.hpp"
#include "cohort/checkpoint_manager.hpp"
#include "cohort/communicator.hpp"
#include "cohort/coordinator.hpp"
#include "cohort/device.hpp"
#include "cohort/dist_model.hpp"
#include "cohort/elastic.hpp"
#include "cohort/gradient_sync.hpp"
#include "cohort/grid.hpp"
#include "cohort/helpers.hpp"
#include "cohort/info.hpp"
#include "cohort/logger.hpp"
#include "cohort/parallel.hpp"
#include "cohort/sampler.hpp"
#include "cohort/sharded.hpp"
#include "cohort/stop_request.hpp"
#include "cohort/world.hpp"
