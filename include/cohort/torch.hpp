// Data, sharded and tensor parallelism for libtorch. It is header-only, so libcohort never links
// libtorch; a program that includes it links both. docs/torch.md is its manual.
#pragma once

#include "cohort/torch/version.hpp"
// The check of the version comes first.
#include "cohort/cohort.hpp"
#include "cohort/torch/autograd.hpp"
#include "cohort/torch/batch_norm.hpp"
#include "cohort/torch/codec.hpp"
#include "cohort/torch/data.hpp"
#include "cohort/torch/elastic.hpp"
#include "cohort/torch/model.hpp"
#include "cohort/torch/optimizer.hpp"
#include "cohort/torch/random_state.hpp"
#include "cohort/torch/sharded_optimizer.hpp"
#include "cohort/torch/state_dict.hpp"
#include "cohort/torch/tensor_parallel.hpp"
#include "cohort/torch/tensors.hpp"
#include "cohort/torch/transfers.hpp"
