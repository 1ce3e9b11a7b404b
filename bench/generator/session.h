// An ES::Session that numbers its commits.
#pragma once

#include "ES.hh"
#include "modes.h"

inline std::wstring wide(const std::string& ascii) { return {ascii.begin(), ascii.end()}; }

class Session {
 public:
  Session(const Options& options, const std::string& name, const std::string& source) {
    auto service = find<ES::Service>(options.text("service"))->full_reference();
    ES::OpenedSession_var opened = service->open_session(wide(name).c_str(), wide(source).c_str());
    handle_ = opened->handle;
    last_number_ = opened->last_number;
  }

  ES::Session_ptr operator->() { return handle_; }

  // The next commit, which confirms these events.
  ES::Work work(const ES::ReceivedSeq& received = {}) {
    ES::Work work;
    work.number = ++last_number_;
    work.sent_ahead = 0;
    work.confirmed.length(received.length());
    for (size_t i = 0; i < received.length(); ++i) work.confirmed[i] = received[i].id;
    return work;
  }

 private:
  ES::Session_var handle_;
  CORBA::ULongLong last_number_;
};
