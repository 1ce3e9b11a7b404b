// Pushes the lines of standard input, ten to a local transaction.
#include <vector>

#include "common.h"

static std::vector<std::string> read_lines(size_t max_lines) {
  std::vector<std::string> lines;
  for (std::string line; lines.size() < max_lines && std::getline(std::cin, line);) lines.push_back(line);
  return lines;
}

int main(int argc, char** argv) {
  return run(argc, argv, 2, "HOST:PORT GROUP/CHANNEL < LINES", [&](ES::Service_ptr service) {
    ES::ChannelInfo_var info = service->describe(wide(argv[2]).c_str());
    ES::ChannelUtil_var util = util_of(info->channel);
    CosEventChannelAdmin::ProxyPushConsumer_var proxy = connect_supplier(info->channel);

    size_t committed = 0;
    for (auto lines = read_lines(10); !lines.empty(); lines = read_lines(10)) {
      auto transaction = [&] {
        util->local_begin(proxy);
        for (const std::string& line : lines) {
          CORBA::Any event;
          event <<= line.c_str();
          proxy->push(event);  // held, and invisible to consumers
        }
        util->local_commit(proxy);  // on disk when this returns
      };
      // If only the commit's reply was lost, this sends the lines twice: at least once.
      persist(transaction, [&] { util->local_rollback(proxy); });
      std::cout << "committed " << (committed += lines.size()) << std::endl;
    }
    persist([&] { proxy->disconnect_push_consumer(); }, [] {});
  });
}
