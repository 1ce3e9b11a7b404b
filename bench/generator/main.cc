// The load generator: `load MODE NAME=VALUE...` prints one line of JSON.
#include <unistd.h>

#include "modes.h"

CORBA::ORB_ptr orb;

namespace {

const std::map<std::string, Figures (*)(const Options&)> MODES = {
    {"push", push_stream},   {"pull", pull_stream},         {"calls", bare_calls},
    {"batch", batch_stream}, {"single", structured_stream}, {"cycle", cycle_stream},
    {"turn", turn_backlog},  {"block", block_consumers},    {"fill", fill_backlog},
    {"transfer", transfer},  {"place", place_backlog},      {"stick", stick_head},
    {"due", due_events},     {"rounds", ordered_rounds},    {"hold", hold_events},
};

void start_orb() {
  const char* settings[][2] = {
      {"endPoint", "giop:tcp:127.0.0.1:"},
      {"maxGIOPConnectionPerServer", "2000"},  // the default, 5, would make our threads queue
      {"giopMaxMsgSize", "16777216"},          // 100,000 rejections exceed the default
      {nullptr, nullptr},
  };
  int no_arguments = 0;
  orb = CORBA::ORB_init(no_arguments, nullptr, "omniORB4", settings);
  CORBA::Object_var root = orb->resolve_initial_references("RootPOA");
  PortableServer::POA::_narrow(root)->the_POAManager()->activate();
}

}  // namespace

int main(int argc, char** argv) {
  // quick_exit, because a peer may still be calling our consumers and an orderly shutdown would wait.
  try {
    if (argc < 2 || !MODES.count(argv[1])) throw std::invalid_argument("usage: load MODE NAME=VALUE...");
    Options options(argv + 2, argv + argc);
    alarm(options.number("limit"));  // the load ends even if the server hangs or the harness dies
    start_orb();
    print(MODES.at(argv[1])(options));
    std::quick_exit(0);
  } catch (const CORBA::SystemException& error) {
    std::cerr << error._name() << ", minor code 0x" << std::hex << error.minor() << std::endl;
  } catch (const CORBA::Exception& error) {
    std::cerr << error._name() << std::endl;
  } catch (const std::exception& error) {
    std::cerr << error.what() << std::endl;
  }
  std::quick_exit(1);
}
