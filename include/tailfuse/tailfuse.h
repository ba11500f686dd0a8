#pragma once

#include "tailfuse/error.h"
#include "tailfuse/graph.h"
#include "tailfuse/model.h"
#include "tailfuse/profile.h"
#include "tailfuse/program.h"
#include "tailfuse/types.h"
