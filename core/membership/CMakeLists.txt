target_sources(cohort_internal PRIVATE
  agent.cpp applicant.cpp applications.cpp election.cpp heartbeat.cpp mailbox.cpp member.cpp
  sigterm.cpp succession.cpp)
